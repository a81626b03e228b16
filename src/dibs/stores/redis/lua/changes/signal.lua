-- Stores a signal as a step of the task, and wakes the task if it is waiting for that signal.
--
-- Keys: tasks, steps:ID, and the task's indexes.
-- Arguments: task id, step name, value.
-- Reply: a Verdict.
--#include transitions

local id, name, value = unpack(args)
local task, step = find(id), history.step(id, name)
if not task then
  return pack('missing')
elseif step then
  return pack(step.value == value and 'ok' or step.value == '' and 'timed_out' or 'conflict')
elseif task.place == 'final' then
  return pack('wrong_state')
end
history.add_step(id, { name = name, value = value, at = now, aliases = {} })
if task.place == 'blocked' and task.awaits == name then
  transitions.unblock(task)
end
return commit(pack('ok'))
