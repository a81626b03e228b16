-- Makes a running task depend on more parents, unless one is gone or that would make a cycle.
--
-- Keys: tasks, in:ID, gathered:ID, out:STATE:ID, fanout, and the lines of those tasks.
-- Arguments: task id, token, the parents' ids.
-- Reply: [Verdict, the id of the parent at fault or nil].
--#include graph
--#include lines
--#include attempts
--#include wire

local id, token, parents = unpack(args)

-- The tasks that are known not to wait for this one.
local seen = {}

-- The ids of the tasks that this one waits for: its parents, and the first in each line whose key it has.
local function awaited_by(task)
  local found = {}
  local edges = task.has_edges and call('HGETALL', NS .. 'in:' .. task.id) or {}
  for n = 1, #edges, 2 do
    found[#found + 1] = edges[n]
  end
  for _, kind in ipairs(task.place ~= 'final' and { 'order', 'debounce' } or {}) do
    local first, is_own = lines.first(task, kind)
    found[#found + 1] = is_own and first.id or nil
  end
  return found
end

local function waits_for_this_task(parent)
  local todo = { parent }
  while todo[1] do
    local other = table.remove(todo)
    if other == id then
      return true
    elseif not seen[other] and tasks[other] then
      seen[other] = true
      local awaited = awaited_by(tasks[other])
      preload(awaited)
      for n = 1, #awaited do
        todo[#todo + 1] = awaited[n]
      end
    end
  end
  return false
end

local function watch()
  local verdict = check_token(id, token)
  if verdict ~= 'ok' then
    return verdict
  end
  preload(parents)
  for _, parent in ipairs(parents) do
    if not tasks[parent] then
      return 'parent_gone', parent
    end
  end
  -- Others can wait for this task only as its dependents or in its lines, so many gathers need no search.
  local may_be_awaited = tasks[id].order or tasks[id].debounce or graph.has_children(id)
  for _, parent in ipairs(parents) do
    if parent == id or (may_be_awaited and waits_for_this_task(parent)) then
      return 'cycle', parent
    end
  end
  for _, parent in ipairs(parents) do
    local before, state = run('HGET', NS .. 'in:' .. id, parent), graph.state_of(parent)
    if state ~= before then
      graph.put(tasks[id], parent, not before or graph.is_gathered(tasks[id], parent), before, state)
    end
  end
  save(tasks[id])
  return 'ok'
end

local verdict, failed_parent = watch()
return commit(list({ pack(verdict), pack(failed_parent) }))
