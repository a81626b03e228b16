--#include buffer

return pack({ revision, call('SMEMBERS', NS .. 'damaged') })
