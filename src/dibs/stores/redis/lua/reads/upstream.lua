-- Reads what some tasks wait for, and then what those wait for, up to SEARCH_ROWS.
--
-- Keys: tasks, in:ID, and the lines of those tasks.
-- Arguments: the tasks' ids.
-- Reply: [id, the ids that it waits for] for each task.
--#include cycles

local found = {}
cycles.walk(args[1], function(id, awaited)
  found[#found + 1] = { id, awaited }
end)
return pack(found)
