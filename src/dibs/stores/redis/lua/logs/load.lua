-- Imports one page of a log, and wakes the tasks that wait for it.
--
-- Keys: tasks, logs, log_ids, log:LOG, waiting:LOG, wake:logs, and the indexes of the tasks that it wakes.
-- Arguments: the log's task id or "", its name, the page's `dropped`, LogItems.
-- Reply: nil.
--#include waits

local task_id, name, dropped, items = unpack(args)
if task_id ~= '' and call('HEXISTS', TASKS, task_id) == 0 then
  return pack(nil)
end
local log = logs.open(pair(task_id, name), dropped)
local last = logs.last(log)
for _, item in ipairs(items) do
  local position, at, expires_at, data = unpack(item, 1, 4)
  if position == last + 1 then
    last = position
    logs.append(log, data, at, expires_at)
  end
end
if task_id == '' then
  logs.keep_empty(log)
  if items[1] then
    waits.wake(log)
  end
end
return commit(pack(nil))
