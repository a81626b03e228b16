"""The faults, and the series of them that a seed gives."""

import contextlib
import random
import signal
import time
from typing import NamedTuple

from tests.chaos.fleet import PATIENCE, ROLES, send
from tests.chaos.history import LEASE, SERVER, STEP, Fault, now
from tests.support.waiting import wait_until

SLOW_LINK = 1_250_000  # bytes a second, so a lease is the time that ten large values take
_ANYONE = list(ROLES)
# By kind, the roles that it may strike.
_OF_PROCESSES = {
    "kill supervisor": ["supervisor"],
    "kill child": ["supervisor"],
    "kill worker": ["inline", "claimer"],
    "kill producer": ["producer"],
    "freeze supervisor": ["supervisor"],
    "freeze tree": ["supervisor"],
    "freeze inline": ["inline"],
    "freeze claimer": ["claimer"],
    "terminate": ["supervisor", "inline"],
    "step clock": [],
}
_OF_SERVERS = {
    "crash server": [],
    "drop reply": _ANYONE,
    "delay": _ANYONE,
    "silence": _ANYONE,
    "cut": _ANYONE,
    "slow link": _ANYONE,
}
_OF_HOSTS = {
    "partition": _ANYONE,
    "drop requests": _ANYONE,
    "drop replies": _ANYONE,
    "packet loss": _ANYONE,
    "isolate server": [],
}
# A fault that starts processes or stops the whole fleet costs the most, so the others are dealt more often.
_EXTRA_CARDS = {"freeze claimer": 3} | {kind: 2 for kind, roles in (_OF_SERVERS | _OF_HOSTS).items() if roles}


class Blow(NamedTuple):
    kind: str
    seat: str
    force: float  # from 0 to 1


def choose(seed, count, has_server, has_hosts):
    """Kinds are dealt from a deck. The first has one card of each, so that a short run has them all."""
    kinds = _OF_PROCESSES | (_OF_SERVERS if has_server else {}) | (_OF_HOSTS if has_hosts else {})
    cards = [kind for kind in kinds for _ in range(1 + _EXTRA_CARDS.get(kind, 0))]
    rng = random.Random(seed)
    deck, blows = rng.sample(list(kinds), len(kinds)), []
    for _ in range(count):
        deck = deck or rng.sample(cards, len(cards))
        kind = deck.pop()
        seats = [seat for role in kinds[kind] for seat in ROLES[role]] or [SERVER]
        rested = [seat for seat in seats if all(seat != blow.seat for blow in blows[-5:])]
        blows.append(Blow(kind, rng.choice(rested or seats), rng.random()))
    return blows


class Striker:
    """Each method does one fault from beginning to end, and leaves its victim at work again."""

    def __init__(self, history, stage):
        self._clock = stage.clock
        self._history = history
        self._server = stage.server
        self._network = stage.network

    def strike(self, blow, seat):
        if seat:
            seat.require_alive()
        special = {"kill child": self._kill_child, "drop reply": self._drop_reply}
        special |= dict.fromkeys(_OF_HOSTS, self._drop_packets)
        (special.get(blow.kind) or getattr(self, f"_{blow.kind.split()[0]}"))(blow, seat)

    @contextlib.contextmanager
    def _noted(self, blow, seat, pid=0):
        victim, began = seat.name if seat else SERVER, now()
        try:
            yield
        finally:
            self._history.write(Fault(blow.kind, victim, began, now(), pid))

    def _crash(self, blow, seat):
        with self._noted(blow, seat):
            self._server.kill()
            time.sleep(blow.force**3 * 1.2 * LEASE)  # mostly brief, now and then past the lease
            self._server.start()

    def _step(self, blow, seat):
        """Back and then forward, since timers set on a clock that was a day ahead would outlast the run."""
        with self._noted(blow._replace(kind="clock back"), seat):
            self._clock.step(-STEP)
        time.sleep(_past_the_lease(blow))
        with self._noted(blow._replace(kind="clock forward"), seat):
            self._clock.step(STEP)

    def _kill(self, blow, seat):
        offspring = seat.offspring()
        with self._noted(blow, seat):
            seat.process.kill()
        seat.await_end(offspring)
        seat.start()
        seat.await_ready()

    def _kill_child(self, blow, seat):
        children = wait_until(lambda: seat.offspring("dibs.worker.child"), PATIENCE, 0.05)
        child = children[int(blow.force * len(children))]
        with self._noted(blow, seat, child):
            send(signal.SIGKILL, [child])

    def _terminate(self, blow, seat):
        offspring = seat.offspring()
        with self._noted(blow, seat):
            # As a service manager may, which signals every process of the unit.
            send(signal.SIGTERM, [seat.process.pid, *(offspring if blow.force > 0.5 else [])])
            seat.await_clean_exit(offspring)
        seat.start()
        seat.await_ready()

    def _freeze(self, blow, seat):
        frozen = [seat.process.pid]
        with self._noted(blow, seat):
            send(signal.SIGSTOP, frozen)
            try:
                if blow.kind == "freeze tree":
                    frozen += seat.offspring()
                    send(signal.SIGSTOP, frozen)
                time.sleep(_past_the_lease(blow))
            finally:
                send(signal.SIGCONT, random.Random(blow.force).sample(frozen, len(frozen)))

    def _cut(self, blow, seat):
        with self._noted(blow, seat):
            for _ in range(1 + int(10 * blow.force)):
                seat.relay.cut()
                time.sleep(0.03)

    def _drop_reply(self, blow, seat):
        with self._noted(blow, seat):
            for _ in range(1 + int(5 * blow.force)):
                seat.relay.swallow_reply()
                time.sleep(0.15)
            seat.relay.heal()

    def _delay(self, blow, seat):
        with self._noted(blow, seat):
            seat.relay.delay(0.02 + blow.force * LEASE / 3)
            time.sleep(LEASE)
            seat.relay.heal()

    def _slow(self, blow, seat):
        with self.slowed(seat):
            time.sleep(LEASE)

    @contextlib.contextmanager
    def slowed(self, seat):
        with self._noted(Blow("slow link", seat.title, 0), seat):
            seat.relay.throttle(SLOW_LINK)
            yield
            seat.relay.heal()

    def _drop_packets(self, blow, seat):
        dropping = self._network.dropping(
            blow.seat,
            sent=blow.kind != "drop replies",
            received=blow.kind != "drop requests",
            percent=5 + int(35 * blow.force) if blow.kind == "packet loss" else 100,
        )
        # An outage of the server holds up everyone, so it is mostly brief, and now and then past the lease.
        seconds = _past_the_lease(blow) if seat else LEASE * (0.25 + 1.25 * blow.force**2)
        with self._noted(blow, seat), dropping:
            time.sleep(seconds)

    def _silence(self, blow, seat):
        with self._noted(blow, seat):
            seat.relay.silence()
            time.sleep(_past_the_lease(blow))
            seat.relay.heal()


def _past_the_lease(blow):
    return LEASE * (1.2 + blow.force / 2)
