-- Stores a signal as a step of the task, and wakes the task if it is waiting for that signal.
--
-- Keys: tasks, steps:ID, step_order:ID, receipts, and the task's indexes.
-- Arguments: task id, step name, value, request id or nil.
-- Reply: a Verdict.
--#include waits

local id, name, value, request = unpack(args, 1, 4)

local function signal()
  local task, step = find(id), steps.find(id, name)
  if not task then
    return 'missing'
  elseif step then
    return step.value == value and 'ok' or step.value == '' and 'timed_out' or 'conflict'
  elseif task.place == 'final' then
    return 'wrong_state'
  end
  steps.add(id, { name = name, value = value, at = now })
  local awaits_it = task.place == 'blocked' and not task.wait and task.awaits == name
  if awaits_it or waits.lists(task, $WAIT_SIGNALS, name) then
    transitions.unblock(task)
  end
  return 'ok'
end

-- The task may have read the first try's signal and deleted it.
if request and history.receipt('signal:' .. request) then
  return pack('ok')
end
local verdict = signal()
if verdict ~= 'ok' then
  return pack(verdict)
elseif request then
  history.put_receipt('signal:' .. request)
end
return commit(pack('ok'))
