"""Redis 7 or later, or Valkey. Each method of the store is one Lua script; see lua/include/prelude.lua.

`store.py` names the script of each method, and `scripts.py` assembles it. Most of a script is modules that
are built when first used: see `lua/include/on_demand.lua`. These paths are in `lua/`:

- A claim: `exchange.lua`, then `include/fast_claim.lua` or `include/claim.lua`, then `include/leases.lua`.
- A retry: `include/settle.lua` checks the token, `include/endings.lua` ends the attempt,
  `include/transitions.lua` sets the timer, and `include/maintenance.lua` fires it.
- A step: `attempts/write.lua` or `attempts/save_step.lua`, then `include/writes.lua`.
"""

from dibs.stores.contract import Settings, Store
from dibs.stores.redis.store import RedisStore


def connect(settings: Settings) -> Store:
    return RedisStore(settings)
