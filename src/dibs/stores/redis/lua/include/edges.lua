-- Passing a parent's outcome on to its dependents, which run after it, fail with it, or revive with its replay.
--#include waits

local edges = on_demand({}, function(edges)
  -- The tasks whose edges have been rebuilt since `edges.settle` read its batch.
  local restarted = {}

  function edges.awaits_signal(task)
    return task.awaits ~= nil and is_signal(task.awaits)
  end

  -- Begins a new run of a final task, and returns a Verdict. `fresh` discards its steps, logs and gathered parents,
  -- and `ending` is a history entry for its last run.
  function edges.restart(task, kind, fresh, ending)
    if task.unique and holder_of(task.unique) then
      return 'unique_taken'
    elseif task.debounce and lines.pending(task) then
      return 'successor_pending'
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
      steps.delete_all(task.id)
      logs.delete_streams(task.id)
    end
    if ending then
      history.append(task.id, ending)
    end
    history.note(task, kind)
    task.attempts, task.claims, task.replayed = 0, 0, true
    task.has_steps, task.cancels_spawned = steps.any(task.id), nil
    task.started_at, task.finished_at, task.worker, task.token, task.stopped_by = nil, nil, nil, nil, nil
    for _, field in ipairs({ 'result', 'error', 'progress' }) do
      set_bytes(task, field, nil)
    end
    -- A dependent that never ran keeps the delay it was given; a task that an operator replays is due now.
    if kind == 'replayed' then
      task.run_at = now
    end
    limits.join(task.limits, false)
    if task.debounce then
      lines.join(task, 'debounce')
    end
    transitions.rebuild_edges(task, fresh and {} or graph.gathered(task.id))
    restarted[task] = true
    transitions.follow_edges(task)
    marks.add(task.id)
    return 'ok'
  end

  function edges.revive(task)
    local verdict = edges.restart(task, 'revived')
    if verdict == 'unique_taken' or verdict == 'successor_pending' then
      history.note(task, 'not_revived')
    end
  end

  -- Changes one edge's state, and lets the dependent run, fail or revive as a result.
  local function update_edge(task, parent, gathered, before, state)
    graph.put(task, parent, gathered, before, state)
    if task.wait then
      if state ~= 'open' and waits.lists(task, $WAIT_TASKS, parent) then
        return transitions.unblock(task)
      end
    elseif task.place == 'blocked' and not edges.awaits_signal(task) then
      return transitions.follow_edges(task, state == 'failed' and not gathered and parent or nil, task.wake_at)
    end
    save(task)
    -- A revival that another failed parent refused is tried again when that one is replayed in turn.
    local stopped_upstream = task.status == 'upstream_failed' and task.failed_edges == 0
    local stopped_by_parent = task.status == 'dead_letter' and task.stopped_by == parent
    if state ~= 'failed' and (stopped_upstream or stopped_by_parent) then
      edges.revive(task)
    end
  end

  -- Up to `most` edges of the parent that are out of date, in the order of their dependents' seqs.
  local function outdated_edges(parent, most)
    local wanted, found, sources = graph.state_of(parent) or 'open', {}, 0
    for _, state in ipairs(EDGE_STATES) do
      if state ~= wanted then
        local children = run('ZRANGE', graph.out_key(state, parent), '0', scores[most - 1])
        sources = sources + (children[1] and 1 or 0)
        for n = 1, #children do
          found[#found + 1] = { parent = parent, child = children[n], before = state, state = wanted }
        end
      end
    end
    if sources > 1 then
      for _, edge in ipairs(found) do
        edge.seq = tonumber(call('ZSCORE', graph.out_key(edge.before, parent), edge.child))
      end
      table.sort(found, function(a, b)
        return a.seq < b.seq
      end)
    end
    return found
  end

  -- Updates up to `budget` edges of marked parents, oldest mark first. Returns whether any are left.
  function edges.settle(budget)
    local parents = marks.oldest(max(budget, 1))
    while parents[1] and budget > 0 do
      -- The edges of many parents are found first, so that their dependents are read with one command.
      local outdated, children = {}, {}
      for _, parent in ipairs(parents) do
        local found = outdated_edges(parent, budget)
        if #found < budget then
          marks.remove(parent)
        end
        for n = 1, min(#found, budget) do
          outdated[#outdated + 1], children[#children + 1] = found[n], found[n].child
        end
        budget = budget - max(#found, 1)
        if budget <= 0 then
          break
        end
      end
      preload(children)
      restarted = {}
      for _, edge in ipairs(outdated) do
        local task, parent = tasks[edge.child], edge.parent
        -- A parent that has changed meanwhile is marked again, so its edges are left for the next batch.
        if not task then
          set_aside(edge.child, graph.out_key(edge.before, parent), edge.child)
        elseif not restarted[task] and (graph.state_of(parent) or 'open') == edge.state then
          update_edge(task, parent, graph.is_gathered(task, parent), edge.before, edge.state)
        end
      end
      parents = marks.oldest(max(budget, 1))
    end
    lines.advance()
    meta.notify = meta.notify or parents[1] ~= nil
    return parents[1] ~= nil
  end
end)
