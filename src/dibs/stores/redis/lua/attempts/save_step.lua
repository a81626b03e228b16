-- Saves a step of a running task together with the tasks that the step enqueues, unless the step exists.
--
-- Keys: steps:ID, and those of an enqueue.
-- Arguments: task id, token, step name, value, new tasks.
-- Reply: [Verdict, Step or nil, whether it was written now]. Refuses with 'conflict' or 'orphan'.
--#include enqueue
--#include attempts
--#include wire

local id, token, name, value, inserts = unpack(args)
local verdict = check_token(id, token)
if verdict ~= 'ok' then
  return commit(list({ pack(verdict), NIL, pack(false) }))
end
local step = history.step(id, name)
if not step then
  local answers, refusal = enqueue(inserts)
  if refusal then
    return refusal
  end
  step = { name = name, value = value, at = now, aliases = {} }
  for n, answer in pairs(answers) do
    if answer ~= inserts[n][ID] then
      step.aliases[inserts[n][ID]] = answer
    end
  end
  history.add_step(id, step)
  -- The caller has the value, so it is not sent back.
  step.value = ''
  return commit(list({ pack(verdict), step_piece(step), pack(true) }))
end
return commit(list({ pack(verdict), step_piece(step), pack(false) }))
