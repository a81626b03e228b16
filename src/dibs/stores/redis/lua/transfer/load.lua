-- Imports tasks as they were exported, and any limits that do not exist yet.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: the tasks (see wire.bundle), LimitStates, the lowest fence to go on from.
-- Reply: a Verdict for each task.
--#include edges
--#include labels
--#include links

local bundles, limit_states, fence = unpack(args)

local function load_one(task, bytes, entries, stored_steps, gathered, ancestors)
  local unfinished = task.place ~= 'final'
  if find(task.id) then
    return 'skipped'
  elseif unfinished and task.unique and holder_of(task.unique) then
    return 'unique_taken'
  end
  meta.fence = max(meta.fence, task.fence)
  task.lane, task.gate, task.open_edges, task.failed_edges = lanes[pair(task.queue, task.name)], nil, 0, 0
  insert(task)
  -- Imported tasks that have no position yet join their lines by due time.
  task.is_new = nil
  for field, value in pairs(bytes) do
    set_bytes(task, field, value)
  end
  for _, entry in ipairs(entries) do
    history.append(task.id, entry)
  end
  for _, step in ipairs(stored_steps) do
    steps.add(task.id, step)
  end
  task.has_steps = stored_steps[1] and steps.any(task.id)
  links.load(task, ancestors)
  labels.add(task)
  permits.load(task)
  if unfinished then
    limits.join(task.limits, false)
  end
  if task.debounce_position then
    lines.restore(task, 'debounce')
  elseif task.debounce and unfinished then
    lines.join(task, 'debounce')
  end
  if task.order_position then
    lines.restore(task, 'order')
  end
  local failed_parent = task.status ~= 'completed' and transitions.rebuild_edges(task, gathered)
  if task.status == 'queued' or task.status == 'retry_scheduled' then
    transitions.schedule(task)
  elseif task.status == 'waiting' and task.wait then
    waits.suspend(task, task.wait, task.wake_at)
  elseif task.status == 'waiting' and not edges.awaits_signal(task) then
    transitions.follow_edges(task, failed_parent, task.wake_at)
  else
    save(task)
    if task.status == 'running' then
      limits.occupy(task.limits)
      -- It runs without having been counted as started here.
      tally(task.lane, 'not_completed', -1)
    end
  end
  marks.add(task.id)
  return 'ok'
end

meta.fence = max(meta.fence, fence)
for _, limit_state in ipairs(limit_states) do
  local key = limit_state.rule[$RULE_KEY]
  if not limits.get(key).exists then
    limit_state.used, limit_state.users = 0, 0
    limits.edit(key).state = limit_state
  end
end
local verdicts = {}
for n, bundle in ipairs(bundles) do
  verdicts[n] = load_one(unpack(bundle))
end
edges.settle($BATCH_SIZE)
return commit(pack(verdicts))
