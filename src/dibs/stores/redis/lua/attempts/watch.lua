-- Makes a running task depend on more parents, unless one is gone or that would make a cycle.
--
-- Keys: tasks, in:ID, gathered:ID, out:STATE:ID, fanout.
-- Arguments: task id, token, the parents' ids.
-- Reply: [Verdict, the id of the parent at fault or nil].
--#include graph
--#include attempts
--#include wire

local id, token, parents = unpack(args)

local function downstream()
  local seen, todo = { [id] = true }, { id }
  while todo[1] do
    for _, child in ipairs(graph.children(table.remove(todo))) do
      if not seen[child] then
        seen[child], todo[#todo + 1] = true, child
      end
    end
  end
  return seen
end

local function watch()
  local verdict = check_token(id, token)
  if verdict ~= 'ok' then
    return verdict
  end
  preload(parents)
  local has_edges = false
  for _, parent in ipairs(parents) do
    if not tasks[parent] then
      return 'parent_gone', parent
    end
    has_edges = has_edges or tasks[parent].has_edges
  end
  -- Only a task that has parents can depend on this one, so the usual gather needs no search.
  local below = has_edges and downstream() or { [id] = true }
  for _, parent in ipairs(parents) do
    if below[parent] then
      return 'cycle', parent
    end
  end
  for _, parent in ipairs(parents) do
    local before, state = run('HGET', NS .. 'in:' .. id, parent), graph.state_of(parent)
    if state ~= before then
      graph.put(tasks[id], parent, not before or graph.is_gathered(id, parent), before, state)
    end
  end
  save(tasks[id])
  return 'ok'
end

local verdict, failed_parent = watch()
return commit(list({ pack(verdict), pack(failed_parent) }))
