"""Redis 7 or later, or Valkey. Each method of the store is one Lua script; see lua/include/prelude.lua."""

from dibs.stores.contract import Settings, Store
from dibs.stores.redis.store import RedisStore


def connect(settings: Settings) -> Store:
    return RedisStore(settings)
