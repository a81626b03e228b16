--#include reply

return records_piece(args[1], args[2])
