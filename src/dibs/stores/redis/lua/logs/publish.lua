-- Appends messages to their channels, each once for its request id, and wakes the tasks that wait for them.
--
-- Keys: logs, log_ids, log:LOG, waiting:LOG, wake:logs, receipts, and the indexes of the tasks that it wakes.
-- Arguments: NewMessages.
-- Reply: nil.
--#include waits

waits.publish(args[1])
return commit(pack(nil))
