"""A worker made of `Client.claim` and `complete`. It never looks at the time, so it sends stale writes."""

import contextlib
import itertools
import os
import time

import dibs
from tests.chaos.history import LEASE, Acked, Started, now
from tests.chaos.member import NAME, history, mark, shared

_AT_ONCE = 3


def serve(client, claims):
    history.write(*(Started(claim.task.id, claim.token, os.getpid(), now()) for claim in claims))
    time.sleep(LEASE / 6)
    with contextlib.suppress(dibs.LeaseLost, dibs.StoreUnavailable):
        client.renew(claims[-1].task.id, claims[-1].token)
    for claim in claims:
        with contextlib.suppress(dibs.LeaseLost, dibs.StoreUnavailable):
            client.complete(claim.task.id, claim.token, [claim.fence])


def main():
    client, labels = dibs.Client(), (f"{NAME}.{number}" for number in itertools.count())
    for names in itertools.cycle([["errand"], ["errand"], ["errand", "once"]]):
        with contextlib.suppress(dibs.StoreUnavailable):
            if claims := client.claim_many(_AT_ONCE, NAME, LEASE, names):
                serve(client, claims)
            elif shared("closing").exists():
                mark("done")
                time.sleep(0.05)
            else:  # it makes its own work, so that a fault nearly always finds it holding claims
                for label in itertools.islice(labels, _AT_ONCE):
                    task = client.enqueue("errand", {"label": label}, max_attempts=100)
                    history.write(Acked(task.id, label))


if __name__ == "__main__":
    main()
