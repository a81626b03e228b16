-- Passing a parent's outcome on to its dependents, which run after it, fail with it, or revive with its replay.
--#include transitions

local edges = {}

function edges.awaits_signal(task)
  return task.awaits ~= nil and string.find(task.awaits, '$SIGNAL', 1, true) == 1
end

-- Begins a new run of a final task, and returns a Verdict. `fresh` discards its steps and gathered parents,
-- and `ending` is a history entry for its last run.
function edges.restart(task, kind, fresh, ending)
  if task.unique and holder_of(task.unique) then
    return 'unique_taken'
  end
  local states = {}
  preload(task.after or {})
  for _, parent in ipairs(task.after or {}) do
    states[graph.state_of(parent) or 'gone'] = true
  end
  if states.gone then
    return 'parent_gone'
  elseif states.failed and not task.runs_after_failure then
    return 'parent_failed'
  end
  if fresh then
    run('UNLINK', NS .. 'steps:' .. task.id)
  end
  if ending then
    history.append(task.id, ending)
  end
  history.note(task, kind)
  task.attempts, task.claims, task.replayed = 0, 0, true
  task.started_at, task.finished_at, task.worker, task.token, task.stopped_by = nil, nil, nil, nil, nil
  for _, field in ipairs({ 'result', 'error', 'progress' }) do
    set_bytes(task, field, nil)
  end
  -- A dependent that never ran keeps the delay it was given; a task that an operator replays is due now.
  if kind == 'replayed' then
    task.run_at = now
  end
  limits.join(task, false)
  transitions.rebuild_edges(task, fresh and {} or graph.gathered(task.id))
  transitions.follow_edges(task)
  graph.mark(task.id)
  return 'ok'
end

function edges.revive(task)
  if edges.restart(task, 'revived') == 'unique_taken' then
    history.note(task, 'not_revived')
  end
end

-- Changes one edge's state, and lets the dependent run, fail or revive as a result.
local function update_edge(task, parent, gathered, before, state)
  graph.put(task, parent, gathered, before, state)
  if task.place == 'blocked' and not edges.awaits_signal(task) then
    return transitions.follow_edges(task, state == 'failed' and not gathered and parent or nil)
  end
  save(task)
  -- A revival that another failed parent refused is tried again when that one is replayed in turn.
  local stopped_upstream = task.status == 'upstream_failed' and task.failed_edges == 0
  local stopped_by_parent = task.status == 'dead_letter' and task.stopped_by == parent
  if state ~= 'failed' and (stopped_upstream or stopped_by_parent) then
    edges.revive(task)
  end
end

-- Updates up to `budget` edges of marked parents, oldest mark first. Returns whether any are left.
function edges.settle(budget)
  for parent in graph.first_marked do
    if budget <= 0 then
      meta.notify = true
      return true
    end
    local wanted, outdated, states = graph.state_of(parent) or 'open', {}, {}
    for _, state in ipairs({ 'open', 'ok', 'failed' }) do
      if state ~= wanted and #outdated < budget then
        for _, child in ipairs(run('ZRANGE', graph.out_key(state, parent), 0, budget - #outdated - 1)) do
          outdated[#outdated + 1], states[child] = child, state
        end
      end
    end
    if #outdated < budget then
      graph.unmark(parent)
    end
    preload(outdated)
    for _, child in ipairs(outdated) do
      if tasks[child] then
        update_edge(tasks[child], parent, graph.is_gathered(child, parent), states[child], wanted)
      else
        set_aside(child, graph.out_key(states[child], parent), child)
      end
    end
    budget = budget - max(#outdated, 1)
  end
  return false
end
