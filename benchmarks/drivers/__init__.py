"""One module for each queue, run in that queue's environment.

A driver has a handler that returns `probe.hit(sent)`, and these functions, plain or coroutines:

- `setup()`: prepare the store.
- `one(sent)`: enqueue a task. `many(count)`, if it has a bulk call: enqueue that many at once.
- `unacknowledged(total)`: how many of the `total` tasks enqueued the store does not yet know to be done.
- `results()`: how many results the store holds.
- `work()`: be the worker. Or `WORKER`: the arguments to Python that start its own.

One that takes part in `benchmarks.sustained` marks "ready" in each worker, has a handler that calls
`starts.record`, and also has:

- `submit(arrivals)`: enqueue a task for each.
- `unfinished()`, `retained()`: how many tasks in the store have not ended, and how many have.

A driver in JavaScript runs on Node, under main.js.
"""
