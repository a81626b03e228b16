-- The search for a cycle among tasks that wait for each other, through edges and lines.
--#include graph
--#include lines

local cycles = { rows = 0 }
do
  local seen = {}

  -- The ids of the task's parents, and of the first in each line whose key it has.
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

  -- Calls `visit` with the id of each task in `todo` or upstream of them, and with what it waits for. It passes
  -- over those of earlier walks, and ends once the script has read SEARCH_ROWS. Returns true as soon as `visit` does.
  function cycles.walk(todo, visit)
    local at = 1
    while todo[at] and cycles.rows < $SEARCH_ROWS do
      local id = todo[at]
      if not seen[id] then
        if tasks[id] == nil then
          preload({ unpack(todo, at, min(#todo, at + 99)) })
        end
        local awaited = tasks[id] and awaited_by(tasks[id]) or {}
        seen[id], cycles.rows = true, cycles.rows + 1 + #awaited
        if visit(id, awaited) then
          return true
        end
        for n = 1, #awaited do
          todo[#todo + 1] = awaited[n]
        end
      end
      at = at + 1
    end
    return false
  end
end
