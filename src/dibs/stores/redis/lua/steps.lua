--#include history
--#include reply

return list({ pack(now), list_of(history.steps(args[1]), step_piece) })
