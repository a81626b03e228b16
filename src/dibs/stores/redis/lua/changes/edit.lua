-- Changes a task's payload, due time, priority or queue, as docs/internals/operating.md says. A resend gets the
-- first reply.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: the fields of an Edit, in order.
-- Reply: a Verdict.
--#include transitions

local request, id, note, payload, run_at, delay, priority, queue = unpack(args, 1, 8)
run_at = run_at or (delay and now + delay)

local function move_to_lane(task, lane)
  write('ZREM', status_index(task.lane, task.status), id)
  write('ZADD', status_index(lane, task.status), digits(task.seq), id)
  task.lane = lane
  -- The lane may not be the last in `known_lanes`, which is where subscriptions look for new ones.
  if call('ZADD', NS .. 'known_lanes', 'NX', digits(task.seq), lane.key) == 1 then
    meta.lane_changes = meta.lane_changes + 1
  end
end

local function edit(task)
  if not task then
    return 'missing'
  elseif task.status == 'running' or task.status == 'completed' then
    return 'wrong_state'
  elseif task.place == 'final' and run_at then
    return 'conflict'
  end
  local keeps_place = task.place == 'final' or task.place == 'blocked'
  if not keeps_place then
    -- Its members in the indexes are made from the old values.
    leave_place(task)
    -- A timer that has run out is left to maintenance, or it would join its order line ahead of earlier ones.
    keeps_place = task.place == 'timer' and (run_at or task.run_at) == task.run_at
  end
  task.run_at, task.priority = run_at or task.run_at, priority or task.priority
  if payload then
    set_bytes(task, 'payload', payload)
  end
  if queue and queue ~= task.lane.queue then
    move_to_lane(task, lanes[pair(queue, task.lane.name)])
  end
  history.note(task, 'edited', note)
  if keeps_place then
    save(task)
  else
    transitions.schedule(task)
  end
  return 'ok'
end

local receipt = history.receipt('edit:' .. request)
if receipt then
  return pack(receipt)
end
local verdict = edit(find(id))
history.put_receipt('edit:' .. request, verdict)
return commit(pack(verdict))
