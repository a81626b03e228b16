"""PostgreSQL 14 and later. Each operation is one call of a function in `sql/`; start at `call.sql`.

`scripts.py` explains the `@name` and `{NAME}` in that SQL, and `locks.sql` has the rules of locking.

- A claim: `exchange.sql`, then `claim.sql`, which has `claim_plain.sql` or `choose.sql` choose the tasks.
- A retry: `settle.sql` ends the attempt and sets the timer, and `maintenance.sql` has `timers.sql` fire it.
- A step: `writes.sql`.
- The lower bounds at which scans start: `generations.sql`.
"""

from dibs.stores.contract import Settings, Store
from dibs.stores.postgres.store import PostgresStore


def connect(settings: Settings) -> Store:
    return PostgresStore(settings)
