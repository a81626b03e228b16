-- Reads what `dibs doctor` says about the stored data.
--
-- Keys: meta, damaged.
-- Arguments: none.
-- Reply: [revision, the ids of damaged tasks].
--#include buffer

return pack({ revision, call('SMEMBERS', NS .. 'damaged') })
