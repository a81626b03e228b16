-- How edges are stored. An edge runs from a parent to a dependent, and its state is 'open', 'ok' or 'failed'.
--#include marks
--#include tasks

local EDGE_STATES = { 'failed', 'ok', 'open' }
local graph = on_demand({}, function(graph)
  local FANOUT = NS .. 'fanout'

  function graph.out_key(state, parent)
    return NS .. 'out:' .. state .. ':' .. parent
  end

  -- The state that an edge from this task should have, or nil if there is no such task.
  function graph.state_of(id)
    if marks.completed[id] and tasks[id] == nil then
      return 'ok'
    end
    local task = find(id)
    if task then
      return task.status == 'completed' and 'ok' or task.place == 'final' and 'failed' or 'open'
    end
  end

  function graph.gathered(id)
    return run('ZRANGE', NS .. 'gathered:' .. id, '0', '-1')
  end

  function graph.is_gathered(task, parent)
    -- Most dependents have one parent, and this saves them a command.
    return not (task.after and task.after[1] == parent)
      and run('ZSCORE', NS .. 'gathered:' .. task.id, parent) ~= false
  end

  function graph.has_children(id)
    return run('HEXISTS', FANOUT, id) == 1
  end

  -- The ids of the task's dependents: all of them, or up to `limit`.
  function graph.children(id, limit)
    local found = {}
    for _, state in ipairs(EDGE_STATES) do
      if #found ~= limit then
        local last = limit and limit - #found - 1 or -1
        for _, child in ipairs(run('ZRANGE', graph.out_key(state, id), 0, last)) do
          found[#found + 1] = child
        end
      end
    end
    return found
  end

  local function count(task, gathered, state, step)
    if state == 'open' then
      task.open_edges = task.open_edges + step
    elseif state == 'failed' and not gathered then
      task.failed_edges = task.failed_edges + step
    end
  end

  -- Changes an edge from the state `before`, or adds it if there is none. The caller saves the task.
  function graph.put(task, parent, gathered, before, state)
    if before then
      write('ZREM', graph.out_key(before, parent), task.id)
    else
      count_in(FANOUT, parent, 1)
      meta.has_edges = 1
      if gathered then
        write('ZADD', NS .. 'gathered:' .. task.id, '0', parent)
      end
    end
    write('ZADD', graph.out_key(state, parent), format('%d', task.seq), task.id)
    write('HSET', NS .. 'in:' .. task.id, parent, state)
    count(task, gathered, before, -1)
    count(task, gathered, state, 1)
    task.has_edges = true
  end

  -- Deletes the edges from the task's parents, and returns how many there were.
  function graph.remove_edges(task)
    if not task.has_edges then
      return 0
    end
    local parents, gathered = NS .. 'in:' .. task.id, NS .. 'gathered:' .. task.id
    local found = run('HGETALL', parents)
    for n = 1, #found, 2 do
      write('ZREM', graph.out_key(found[n + 1], found[n]), task.id)
      count_in(FANOUT, found[n], -1)
    end
    run('DEL', gathered, parents)
    task.has_edges, task.open_edges, task.failed_edges = nil, 0, 0
    return #found / 2
  end

  -- Deletes the edges from those of these parents that the task has gathered. The caller saves the task.
  function graph.unwatch(task, parents)
    for _, parent in ipairs(parents) do
      if run('ZREM', NS .. 'gathered:' .. task.id, parent) == 1 then
        local state = run('HGET', NS .. 'in:' .. task.id, parent)
        write('HDEL', NS .. 'in:' .. task.id, parent)
        write('ZREM', graph.out_key(state, parent), task.id)
        count_in(FANOUT, parent, -1)
        count(task, true, state, -1)
      end
    end
  end
end)
