--#include pages
--#include reply

local query = args[1]
local ids, readable = page(query, query.before, query.limit, true), {}
preload(ids)
for _, id in ipairs(ids) do
  readable[#readable + 1] = tasks[id] and id or nil
end
return records_piece(readable, query.slim)
