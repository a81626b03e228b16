"""One module for each queue, run in that queue's environment.

A driver has a handler that returns `probe.hit(sent)`, and these functions, plain or coroutines:

- `setup()`: prepare the store.
- `one(sent)`: enqueue a task. `many(count)`, if it has a bulk call: enqueue that many at once.
- `unacknowledged(total)`: how many of the `total` tasks enqueued the store does not yet know to be done.
- `results()`: how many results the store holds.
- `work()`: be the worker. Or `WORKER`: the arguments to Python that start its own.
"""
