--#include pages
--#include reply

local query = args[1]
return records_piece(page(query, query.before, query.limit, true), query.slim)
