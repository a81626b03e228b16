from dibs.core.writes import Write, WriteBatch
from tests.stores.driver import token


def batch_of(task_id, claim_token=None, **parts):
    """A batch with one write, which adds a line unless `parts` say otherwise."""
    return WriteBatch(token(), 1, [Write(task_id, claim_token, **parts or {"lines": [b"line"]})])
