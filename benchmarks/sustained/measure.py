"""Runs producers and workers together on one store, and samples them."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from benchmarks.contenders import Contender
from benchmarks.environments import Failed, say
from benchmarks.processes import Tree
from benchmarks.races import install
from benchmarks.rig import Options, Rig
from benchmarks.servers import Place, Servers, long_transaction
from benchmarks.sustained import figures, producing, starts
from benchmarks.sustained.figures import Sample
from benchmarks.sustained.mix import ENQUEUED, STARTS, arrivals

_WARM_UP = 2.0  # seconds of arrivals before the clock starts
_UNWRITTEN = 0.2  # seconds within which a handler's record reaches its file


class Entrant(NamedTuple):
    who: Contender
    options: Options
    template: str  # a name for its PostgreSQL database


@dataclass(frozen=True)
class Plan:
    part: str
    windows: int
    window: float  # seconds
    retention: float  # seconds
    producers: int
    workers: int
    patience: float  # seconds to wait for the start and for the last task
    held: tuple[int, int] | None = None  # the first window of a long transaction, and the first after it

    @property
    def seconds(self) -> float:
        return self.windows * self.window


class Running(NamedTuple):
    place: Place
    rig: Rig
    producers: list[Tree]
    workers: list[Tree]

    def produce(self, how: str, plan: Plan, *arguments: float) -> None:
        for number, producer in enumerate(self.producers):
            self.rig.send(producer, how, plan.part, number, plan.producers, *arguments)

    def sleep_until(self, moment: float) -> None:
        self.rig.until(lambda: time.time() > moment - 0.25, "the run", 0.2)
        time.sleep(max(0, moment - time.time()))

    def sample(self) -> Sample:
        return Sample(
            at=time.time(),
            producers=sum(tree.cpu() for tree in self.producers),
            workers=sum(tree.cpu() for tree in self.workers),
            server=self.place.cpu(),
            storage=(self.place.disk or self.place.size)(),
            memory=sum(tree.memory() for tree in self.workers),
            retained=self.rig.ask("retained"),
        )


@contextlib.contextmanager
def _running(entrant: Entrant, plan: Plan, servers: Servers) -> Iterator[Running]:
    settings = entrant.who.settings | {"part": plan.part, "retention": plan.retention}
    # A driver on Node cannot import these.
    settings |= {"call_size": producing.CALL_SIZE, "backlog": producing.BACKLOG}
    settings["payload"] = next(arrivals("plain", 0, 1, began=0, rate=1)).payload()
    who = replace(entrant.who, settings=settings)
    options = replace(entrant.options, timeout=plan.seconds + plan.patience)
    prepare = partial(install, who, options)
    template = servers.template(entrant.template, prepare) if who.store == "postgres" else ""
    with servers.fresh(who.store, template) as place, Rig(who, place.url, options) as rig:
        workers = [rig.start_worker() for _ in range(plan.workers)]
        producers = [rig.start_producer() for _ in range(plan.producers)]
        for producer in producers:
            rig.send(producer, "setup")
        for producer in producers:
            rig.receive(producer, "setup")
        rig.await_marks("ready", plan.workers, pause=0.05)
        if plan.part == "mix":
            rig.ask("put_schedules")
        yield Running(place, rig, producers, workers)


def capacity(entrant: Entrant, plan: Plan, servers: Servers, seconds: float) -> dict[str, Any]:
    """The throughput and CPU time while producers keep a backlog.

    The first third is left out, since no task is old enough to be deleted at first.
    """
    plan = replace(plan, windows=1, window=seconds, retention=seconds / 4)
    with _running(entrant, plan, servers) as run:
        began, samples = time.time(), []
        run.produce("saturating", plan, began, began + seconds + 1)
        _say_processes(run)
        for moment in (began + seconds / 3, began + seconds):
            run.sleep_until(moment)
            samples.append(run.sample())
        time.sleep(_UNWRITTEN)
        found = figures.period(figures.Tally(starts.read(run.rig.folder), samples), samples, 0, 1)
    if not found["throughput"]:
        raise Failed("no task started while the capacity was measured")
    return {name: found[name] for name in ("throughput", "retained", *figures.CPU)} | {
        "retention": plan.retention
    }


def sustain(entrant: Entrant, plan: Plan, servers: Servers, rate: float) -> dict[str, Any]:
    """Run at `rate` tasks a second, and return what `figures.of_run` does."""
    with _running(entrant, plan, servers) as run, contextlib.ExitStack() as transaction:
        began = time.time() + _WARM_UP
        run.produce("paced", plan, began - _WARM_UP, began + plan.seconds, rate)
        _say_processes(run)
        samples = []
        for boundary in range(plan.windows + 1):
            run.sleep_until(began + boundary * plan.window)
            samples.append(run.sample())
            if plan.held and boundary == plan.held[0]:
                transaction.enter_context(long_transaction(run.place.url))
            elif plan.held and boundary == plan.held[1]:
                transaction.close()
        sent, problems = None, []
        try:
            sent = _finish(run, plan)
        except Failed as failure:
            problems.append(str(failure).splitlines()[0])
        completed = run.rig.ask("completed") if sent and entrant.who.driver.startswith("dibs") else None
        tally = figures.Tally(starts.read(run.rig.folder), samples)
    problems += tally.problems(plan.part, sent, completed) if sent else []
    return figures.of_run(tally, samples, plan.held) | {"problems": problems}


def _finish(run: Running, plan: Plan) -> list[int]:
    """Wait until the store has no unfinished task. Returns the number of arrivals of each kind."""
    rig = run.rig
    replies = [rig.receive(producer, "the wait for the last enqueue") for producer in run.producers]
    sent = [sum(counts) for counts in zip(*replies, strict=True)]
    expected = sum(count * len(STARTS[kind]) for kind, count in zip(ENQUEUED, sent, strict=True))
    rig.until(lambda: starts.count(rig.folder) >= expected, "the wait for the last start", 0.1)
    if plan.part == "mix":
        rig.ask("delete_schedules")
    rig.until(lambda: not rig.ask("unfinished"), "the wait for the last task to complete", 0.1)
    time.sleep(_UNWRITTEN)
    return sent


def _say_processes(run: Running) -> None:
    """For whoever wants to attach a profiler."""
    say(f"  store {run.place.url}, server pid {run.place.pid}, log {run.rig.folder / 'log'}")
    say(f"  producer pids: {' '.join(str(tree.process.pid) for tree in run.producers)}")
    for tree in run.workers:
        children = sorted(set(tree.members()) - {tree.process.pid})
        say(f"  worker pid: {tree.process.pid}, and below it: {' '.join(map(str, children)) or 'none'}")
