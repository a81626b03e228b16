-- Reads one page of a task's history, oldest first.
--
-- Keys: entries:ID.
-- Arguments: task id, the start of the page or "".
-- Reply: [Entries, the start of the next page or nil].
--#include reads

local entries, rest = reads.history(args[1], args[2])
return list({ entries, pack(rest) })
