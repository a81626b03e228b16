--#include edges

local bundles, gauges, fence = unpack(args)

local function load_one(task, bytes, entries, steps, gathered)
  local unfinished = task.place ~= 'final'
  if find(task.id) then
    return 'skipped'
  elseif unfinished and task.unique and holder_of(task.unique) then
    return 'unique_taken'
  end
  meta.fence = max(meta.fence, task.fence)
  task.lane, task.gate, task.open_edges, task.failed_edges = lanes[pair(task.queue, task.name)], nil, 0, 0
  insert(task)
  for field, value in pairs(bytes) do
    set_bytes(task, field, value)
  end
  for _, entry in ipairs(entries) do
    history.append(task.id, entry)
  end
  for _, step in ipairs(steps) do
    history.add_step(task.id, step)
  end
  if unfinished then
    limits.join(task, false)
  end
  local culprit = task.status ~= 'completed' and moves.link(task, gathered)
  if task.status == 'queued' or task.status == 'retry_scheduled' then
    moves.schedule(task)
  elseif task.status == 'waiting' and not edges.awaits_signal(task) then
    moves.judge(task, culprit)
  else
    save(task)
    if task.status == 'running' then
      limits.occupy(task)
    end
  end
  graph.mark(task.id)
  return 'ok'
end

meta.fence = max(meta.fence, fence)
for _, gauge in ipairs(gauges) do
  if not limits.find(gauge.rule[1]) then
    gauge.used, gauge.users = 0, 0
    limits.put(gauge)
  end
end
local verdicts = {}
for n, bundle in ipairs(bundles) do
  verdicts[n] = load_one(unpack(bundle))
end
edges.settle($STRIDE)
return commit(pack(verdicts))
