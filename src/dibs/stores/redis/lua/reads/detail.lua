-- Reads a task with its parents, dependents, limits, and first pages of history and steps.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: task id, whether to leave out payload, result and steps, whether to read the history.
-- Reply: a Detail, or nil if there is no such task.
--#include graph
--#include limits
--#include pauses
--#include reads

local MAX_RELATIVES, MAX_AHEAD = 100, 1000
local task, slim, with_history = find(args[1]), args[2], args[3]
if not task then
  return NIL
end

local function edge(other)
  return { other.id, other.lane.name, other.status }
end

-- The first MAX_RELATIVES items: those that have failed, then the open ones, then the rest.
local function most_relevant(items, state_of)
  local by_state, found = { failed = {}, open = {}, ok = {} }, {}
  for _, item in ipairs(items) do
    table.insert(by_state[state_of(item)], item)
  end
  for _, group in ipairs({ by_state.failed, by_state.open, by_state.ok }) do
    for n = 1, min(#group, MAX_RELATIVES - #found) do
      found[#found + 1] = group[n]
    end
  end
  return found
end

-- There may be thousands, so they are chosen by their edges' states, and only those are read.
local function parents()
  local ids, states, found = {}, {}, {}
  for _, some in ipairs({ task.after or {}, graph.gathered(task.id) }) do
    for _, id in ipairs(some) do
      ids[#ids + 1] = id
    end
  end
  if #ids > MAX_RELATIVES then
    for n, state in ipairs(fetch(NS .. 'in:' .. task.id, ids)) do
      states[ids[n]] = state
    end
  end
  for _, id in ipairs(most_relevant(ids, function(id) return states[id] or 'ok' end)) do
    found[#found + 1] = reads.peek(id) or nil
  end
  found = most_relevant(found, function(parent)
    return parent.status == 'completed' and 'ok' or parent.place == 'final' and 'failed' or 'open'
  end)
  for n, parent in ipairs(found) do
    found[n] = edge(parent)
  end
  return found
end

-- How many of the lane's ready tasks come first, up to `most`. The task may be in another lane, so this bisects.
local function ahead_in(lane, most)
  local low, high = 0, min(most, call('ZCARD', lane.ready))
  while low < high do
    local middle = math.floor((low + high) / 2)
    if precedes(must_find(member_id(call('ZRANGE', lane.ready, middle, middle)[1])), task) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

local detail = { now = now, parents = parents(), dependents = {}, limit_states = {}, ahead = 0 }
detail.paused = is_paused(task.lane)
for n, child in ipairs(graph.children(task.id, MAX_RELATIVES)) do
  detail.dependents[n] = edge(reads.peek(child) or must_find(child))
end
for _, rule in ipairs(task.limits or {}) do
  detail.limit_states[#detail.limit_states + 1] = limits.find(rule[$RULE_KEY]) or nil
end
for _, key in ipairs(task.place == 'ready' and call('SMEMBERS', NS .. 'active') or {}) do
  if lanes[key].queue == task.lane.queue then
    detail.ahead = detail.ahead + ahead_in(lanes[key], MAX_AHEAD - detail.ahead)
  end
end
local pieces = { record = record_piece(task, slim), entries = list({}), steps = list({}) }
if with_history then
  pieces.entries, detail.more_entries = reads.history(task.id, '')
end
if not slim then
  pieces.steps, detail.more_steps = reads.steps(task.id, '')
end
return object(detail, pieces)
