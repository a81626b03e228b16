-- Applies a write that has one step, together with that step's tasks and messages, unless the step exists.
--
-- Keys: those of a write, an enqueue and a publish.
-- Arguments: the Write (see wire.write), new tasks, NewMessages.
-- Reply: [Verdict, Step or nil, whether it was written now]. Refuses with 'conflict' or 'orphan'.
--#include enqueue
--#include waits
--#include writes
--#include wire

local one, inserts, messages = unpack(args)
local id, name = one[WRITE_ID], one[WRITE_STEPS][1][1]
local verdict = writes.check(one, call('HGET', TASKS, id))
local stored = verdict == 'ok' and steps.find(id, name)
if verdict ~= 'ok' or stored then
  return commit(list({ pack(verdict), stored and step_piece(stored) or NIL, pack(false) }))
end

local answers, refusal = enqueue(inserts)
if refusal then
  return refusal
end
local aliases = {}
for n, answer in pairs(answers) do
  if answer ~= inserts[n][ID] then
    aliases[inserts[n][ID]] = answer
  end
end
writes.apply(one, next(aliases) and aliases)
waits.publish(messages)
stored = steps.find(id, name)
-- The caller has the value, so it is not sent back.
stored.value = ''
return commit(list({ pack(verdict), step_piece(stored), pack(true) }))
