-- Stores new tasks: all of them, or none.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: the new tasks (see wire.inserts), and whether they all allow a fast insert.
-- Reply: the time, as an integer, if every task was stored as given. Otherwise [time, answers], where each
--   answer is nil, a Record or a task's id. Refuses with 'conflict' or 'orphan'.
--#include fast_enqueue

local inserts, allows_fast_insert = args[1], args[2]
if allows_fast_insert and fast_enqueue(inserts) then
  return commit(now)
end

-- Even a module that is never built costs a little (see on_demand.lua), so the general code is included only now.
--#include enqueue

local answers, refusal = enqueue(inserts)
if refusal then
  return refusal
elseif not next(answers) then
  return commit(now)
end
--#include wire

-- The caller has the payloads that it has just sent, so they are left out. Once the reply fills a page, the
-- remaining answers are only ids. So is a task whose payload is empty, which would look as if it were left out.
local pieces, room = {}, $PAGE_BYTES
for n, params in ipairs(inserts) do
  local task = answers[n] and room > 0 and must_find(answers[n])
  if task and task.payload_size > 0 then
    -- A task that was just made from these parameters shares their table of parents.
    local just_stored = task.after and params[OPTIONS] and task.after == params[OPTIONS].after
    pieces[n] = record_piece(task, just_stored)
    room = room - #pieces[n]
  else
    pieces[n] = pack(answers[n])
  end
end
return commit(list({ pack(now), list(pieces) }))
