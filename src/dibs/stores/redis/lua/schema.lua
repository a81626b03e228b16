--#include base

return pack($VERSION)
