-- Makes a running task depend on more parents, unless one is gone or that would make a cycle.
--
-- Keys: tasks, in:ID, gathered:ID, out:STATE:ID, fanout, and the lines of those tasks.
-- Arguments: task id, token, the parents' ids.
-- Reply: [Verdict, the id of the parent that is at fault or at which the search stopped, or nil].
--#include cycles
--#include attempts
--#include wire

local id, token, parents = unpack(args)

local function waits_for_this_task(_, awaited)
  for n = 1, #awaited do
    if awaited[n] == id then
      return true
    end
  end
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
  local stopped_at
  for _, parent in ipairs(parents) do
    if parent == id or (may_be_awaited and cycles.walk({ parent }, waits_for_this_task)) then
      return 'cycle', parent
    elseif cycles.rows >= $SEARCH_ROWS then
      stopped_at = parent
      break
    end
  end
  for _, parent in ipairs(parents) do
    local before, state = run('HGET', NS .. 'in:' .. id, parent), graph.state_of(parent)
    if state ~= before then
      graph.put(tasks[id], parent, not before or graph.is_gathered(tasks[id], parent), before, state)
    end
  end
  save(tasks[id])
  return 'ok', stopped_at
end

local verdict, parent = watch()
return commit(list({ pack(verdict), pack(parent) }))
