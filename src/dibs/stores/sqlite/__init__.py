"""SQLite, in a file or in memory. Where the contract is silent, the other stores do as this one does.

`store.py` has the methods, and `runner.py` gives each a transaction (`tx.py`). A call such as
`tx.run("NAME")` runs the statement that follows `-- name: NAME` in `sql/`.

- A claim: `exchange.py`, then `claim.py`.
- A retry: `settle.py` ends the attempt, `transitions.schedule` sets the timer, and `maintenance.py` fires it.
- A step: `writes.py`.
- Retention: `maintenance.py`, then `deletion.py`.
- Waiting for the one write lock: `write_lock.py`.
"""

from dibs.stores.contract import Settings, Store
from dibs.stores.sqlite.store import SQLiteStore


def connect(settings: Settings) -> Store:
    return SQLiteStore(settings)
