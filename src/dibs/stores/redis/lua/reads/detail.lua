-- Reads a task with its parents, dependents, limits, and first pages of history and steps.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: task id, whether to leave out payload, result and steps, whether to read the history.
-- Reply: a Detail, or nil if there is no such task.
--#include graph
--#include lines
--#include listing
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

-- The ready tasks of the task's queue that have a higher priority, or its priority and fair key and come first.
local function count_ahead()
  local member = groups.member(task, task.run_at, task.wake_at)
  local rank, count, groups_left = string.sub(member, 1, 4), 0, $BACKLOG_HEADS

  local function count_groups(prefix, from, till)
    local entries = call('ZRANGEBYLEX', HEADS, '[' .. prefix .. from, '(' .. prefix .. till, 'LIMIT', 0, groups_left)
    groups_left = groups_left - #entries
    for _, group in ipairs(groups.indexed_as(entries, prefix)) do
      local before = group.fair == (task.fair or '') and member or rank
      count = count + call('ZLEXCOUNT', group.key, '-', '(' .. before)
    end
  end

  local turn = spack('>c0I6', rank, task.fair_hash or 0)
  for _, lane in pairs(lanes_for({ queue = task.lane.queue })) do
    for _, closed in ipairs({ false, true }) do
      if count < MAX_AHEAD and groups_left > 0 then
        local prefix = lane_prefix(closed, lane.queue, lane.name)
        count_groups(prefix, '', rank)
        count_groups(prefix, turn, turn .. member)
      end
    end
  end
  return min(count, MAX_AHEAD)
end

local detail = { now = now, parents = parents(), dependents = {}, limit_states = {}, ahead = 0 }
detail.paused = is_paused(task.lane)
for n, child in ipairs(graph.children(task.id, MAX_RELATIVES)) do
  detail.dependents[n] = edge(reads.peek(child) or must_find(child))
end
local function add_limit_states(rules)
  for _, rule in ipairs(rules or {}) do
    local limit = limits.get(rule[$RULE_KEY])
    detail.limit_states[#detail.limit_states + 1] = limit.exists and limit.state or nil
  end
end
add_limit_states(task.limits)
for _, permit in ipairs(task.wanted and { task.wanted } or task.permits or {}) do
  add_limit_states(permit[$PERMIT_LIMITS])
end
if task.place == 'ready' then
  detail.ahead, detail.waits_at = count_ahead(), groups.of(task).waits_at or nil
elseif task.place == 'behind' then
  local blocker = lines.blocker(task)
  detail.blocker = blocker and edge(blocker) or nil
end
local pieces = { record = record_piece(task, slim), entries = list({}), steps = list({}) }
if with_history then
  pieces.entries, detail.more_entries = reads.history(task.id, '')
end
if not slim then
  pieces.steps, detail.more_steps = reads.steps(task.id, '', $PAGE_ROWS)
end
return object(detail, pieces)
