--#include graph
--#include history
--#include limits
--#include pauses
--#include reply

local KIN, AHEAD = 100, 1000
local task = find(args[1])
if not task then
  return NIL
end

local function edge(other)
  return { other.id, other.lane.name, other.status }
end

local function parents()
  local by_state, found = { failed = {}, open = {}, ok = {} }, {}
  for _, ids in ipairs({ task.after or {}, graph.gathered(task.id) }) do
    preload(ids)
    for _, id in ipairs(ids) do
      if tasks[id] then
        table.insert(by_state[graph.state_of(id)], tasks[id])
      end
    end
  end
  for _, group in ipairs({ by_state.failed, by_state.open, by_state.ok }) do
    for n = 1, min(#group, KIN - #found) do
      found[#found + 1] = edge(group[n])
    end
  end
  return found
end

-- By bisection, since the task has no rank in another lane.
local function ahead_in(lane, most)
  local low, high = 0, min(most, call('ZCARD', lane.ready))
  while low < high do
    local middle = math.floor((low + high) / 2)
    if precedes(indexed(ranked_id(call('ZRANGE', lane.ready, middle, middle)[1])), task) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

local detail = { now = now, parents = parents(), dependents = {}, gauges = {}, ahead = 0 }
detail.paused = is_paused(task.lane)
for n, child in ipairs(graph.children(task.id, KIN)) do
  detail.dependents[n] = edge(indexed(child))
end
for _, rule in ipairs(task.limits or {}) do
  detail.gauges[#detail.gauges + 1] = limits.find(rule[1]) or nil
end
for _, key in ipairs(task.place == 'ready' and call('SMEMBERS', NS .. 'active') or {}) do
  if lanes[key].queue == task.lane.queue then
    detail.ahead = detail.ahead + ahead_in(lanes[key], AHEAD - detail.ahead)
  end
end
return object(detail, {
  record = record_piece(task),
  entries = list_of(history.entries(task.id), entry_piece),
  steps = list_of(history.steps(task.id), step_piece),
})
