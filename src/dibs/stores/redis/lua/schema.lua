--#include base

return pack({ $VERSION, call('SMEMBERS', NS .. 'damaged') })
