"""Typed handlers, and what they see while running.

- Declaring and enqueueing: `app.py`, then `handler.py`, which hands new tasks to `client/sending.py`.
- Running: `context.py` puts `Context` together from `Run` and one mixin for each feature. Start at `run.py`.
  The worker's subclass, in `worker/handler_run.py`, calls the handler.
- Steps: `steps.py` runs them, and `journal.py` reads and writes their records.
"""
