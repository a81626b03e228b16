"""The export format: one JSON object a line, each with one key that says what it is.

Tokens are left out, and so is all that a store works out for itself.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from dibs.core.ids import new_tokens
from dibs.core.records import (
    Bundle,
    Entry,
    Hook,
    Kind,
    LimitState,
    Permit,
    Place,
    Record,
    Rule,
    Status,
    Step,
    Wait,
)
from dibs.core.rotation import MAX_WEIGHT, MIN_WEIGHT, fair_hash
from dibs.core.writes import LogId, LogItem, LogPage
from dibs.errors import InvalidTask, shown

VERSION = 2
# Version 2 only adds lines and fields, so one reader serves both.
_READABLE = (1, 2)

_Id = Annotated[str, Meta(pattern="^[0-9A-Za-z]{1,64}\\Z")]
_Name = Annotated[str, Meta(pattern="^[^\0\ud800-\udfff]{1,1100}\\Z")]
_Any = Annotated[str, Meta(pattern="^[^\0\ud800-\udfff]{0,1100}\\Z")]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Micros = Annotated[int, Meta(ge=0, lt=2**53)]
_Priority = Annotated[int, Meta(gt=-(2**31), lt=2**31)]
_Position = Annotated[int, Meta(gt=-(2**53), lt=2**53)]
_Amount = Annotated[float, Meta(ge=0, le=1e15)]


class _Strict(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Header(_Strict):
    version: int
    fence: _Micros


class End(_Strict):
    tasks: _Micros


class Pause(_Strict):
    queue: _Any
    name: _Any


class Schedule(_Strict):
    name: _Name
    cursor: str


class StatsHistory(_Strict):
    samples: str


class Share(_Strict):
    key: _Name
    weight: Annotated[float, Meta(ge=MIN_WEIGHT, le=MAX_WEIGHT)]


class _Rule(_Strict):
    key: _Name
    concurrency: _Count
    rate: _Amount
    per: Annotated[int, Meta(gt=0, lt=2**53)]
    burst: _Amount


class Limit(_Strict):
    rule: _Rule
    tokens: Annotated[float, Meta(ge=-1e15, le=1e15)]
    at: _Micros
    held_until: _Micros
    override: _Rule | None = None
    declared: _Rule | None = None

    def __post_init__(self) -> None:
        if any(rule and rule.key != self.rule.key for rule in (self.override, self.declared)):
            raise ValueError("the rules of a limit must have one key")


class _Entry(_Strict):
    at: _Micros
    kind: Kind
    data: str | None = None
    attempt: _Count = 0
    worker: _Name | None = None
    started_at: _Micros | None = None


class _Step(_Strict):
    name: _Name
    value: str
    at: _Micros
    aliases: dict[_Id, _Id] = {}
    info: str = ""
    position: _Micros = 0


class _Permit(_Strict):
    step: _Name
    limits: list[_Rule]
    cost: _Amount


class _Wait(_Strict):
    signals: tuple[_Name, ...] = ()
    channels: dict[_Name, _Micros] = {}
    tasks: tuple[_Id, ...] = ()


class _Hook(_Strict):
    name: _Name
    queue: _Name
    priority: _Priority


class HandlerHook(_Strict):
    """The hook for the tasks of this name that have none of their own."""

    name: _Name
    hook: _Hook


class _LogItem(_Strict):
    at: _Micros
    data: str
    expires_at: _Micros | None = None


class Log(_Strict):
    """A page of a channel, or of a task's log. Its items have the positions that follow `after`."""

    name: _Name
    after: _Micros
    items: list[_LogItem]
    task: _Id | None = None

    def __post_init__(self) -> None:
        if any((item.expires_at is None) == (self.task is None) for item in self.items):
            raise ValueError("the items of a channel need expires_at, and those of a task's log have none")


class Task(_Strict):
    id: _Id
    name: _Name
    queue: _Name
    status: Status
    payload: str
    run_at: _Micros
    created_at: _Micros
    priority: _Priority = 0
    wake_at: _Micros | None = None
    started_at: _Micros | None = None
    finished_at: _Micros | None = None
    attempts: _Count = 0
    max_attempts: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    claims: _Count = 0
    worker: _Name | None = None
    fence: _Micros = 0
    lease: _Micros = 0
    keep: _Micros | None = None
    digest: _Id | None = None
    origin: _Micros = 0
    after: tuple[_Id, ...] = ()
    # Version 1 of the format has another name for this field.
    runs_after_failure: bool = msgspec.field(default=False, name="tolerant")
    awaits: _Name | None = None
    stopped_by: _Id | None = None
    unique: _Name | None = None
    expires: _Micros | None = None
    limits: list[_Rule] | None = None
    cost: _Amount = 1.0
    fair: _Name | None = None
    order: _Name | None = None
    order_skips_dead: bool = False
    order_position: _Position | None = None
    debounce: _Name | None = None
    debounce_position: _Position | None = None
    spawned_by: _Id | None = None
    ancestors: list[_Id] = []
    labels: tuple[_Name, ...] = ()
    cancels_spawned: bool = False
    on_failure: _Hook | None = None
    wait: _Wait | None = None
    wanted: _Permit | None = None
    permits: list[_Permit] = []
    suspect: bool = False
    replayed: bool = False
    progress: str | None = None
    error: str | None = None
    spec: str = ""
    result: str | None = None
    history: list[_Entry] = []
    steps: list[_Step] = []
    gathered: list[_Id] = []

    def __post_init__(self) -> None:
        # A dead letter that blocks its line has no deletion time.
        blocks = self.status is Status.DEAD_LETTER and self.order_position is not None
        if self.status.final and (self.finished_at is None or (self.wake_at is None and not blocks)):
            raise ValueError("a final task needs finished_at and wake_at")
        for key, position in ((self.order, self.order_position), (self.debounce, self.debounce_position)):
            if key is None and position is not None:
                raise ValueError("a position in a line needs that line's key")
        if self.status is Status.RUNNING and None in (self.started_at, self.wake_at, self.worker):
            raise ValueError("a running task needs started_at, wake_at and worker")
        keys = [rule.key for rule in self.limits or ()]
        for names in (self.after, self.gathered, self.labels, keys, [step.name for step in self.steps]):
            if len(set(names)) < len(names):
                raise ValueError("a parent, label, limit or step is given twice")


Line = Header | Pause | Share | Limit | Schedule | StatsHistory | HandlerHook | Task | Log | End

_KINDS: dict[str, type[Line]] = {
    "dibs_export": Header,
    "pause": Pause,
    "share": Share,
    "limit": Limit,
    "schedule": Schedule,
    "stats_history": StatsHistory,
    "hook": HandlerHook,
    "task": Task,
    "log": Log,
    "end": End,
}
_KEYS = {kind: key for key, kind in _KINDS.items()}
_OPAQUE = ("payload", "progress", "error", "spec", "result")
_PLACES = {Status.RUNNING: Place.LEASED, Status.WAITING: Place.BLOCKED}
_SHARED = [field for field in Task.__struct_fields__ if field in Record.__struct_fields__]


# Stored bytes are nearly always JSON, so they are written as text that can be read, and come back exact.
def as_text(data: Any) -> Any:
    return None if data is None else data.decode(errors="surrogateescape")


def as_bytes(text: Any) -> Any:
    return None if text is None else text.encode(errors="surrogateescape")


def from_bundle(bundle: Bundle) -> Task:
    record = bundle.record
    fields = {name: getattr(record, name) for name in _SHARED}
    fields.update({name: as_text(fields[name]) for name in _OPAQUE})
    if record.status in (Status.QUEUED, Status.RETRY_SCHEDULED):
        fields["wake_at"] = None
    if record.status is Status.CANCELLED:  # Its positions are those of a cancelled lease, which is left out.
        fields["order_position"] = fields["debounce_position"] = None
    if record.limits is not None:
        fields["limits"] = [_from_rule(rule) for rule in record.limits]
    fields["on_failure"] = record.on_failure and from_hook(record.on_failure)
    fields["wait"] = record.wait and _Wait(**asdict(record.wait))
    fields["wanted"] = record.wanted and _from_permit(record.wanted)
    fields["permits"] = list(map(_from_permit, record.permits))
    return Task(
        **fields,
        ancestors=bundle.ancestors,
        history=[
            _Entry(e.at, e.kind, as_text(e.data), e.attempt, e.worker, e.started_at) for e in bundle.entries
        ],
        steps=[
            _Step(
                s.name, as_text(s.value), s.at, dict(sorted(s.aliases.items())), as_text(s.info), s.position
            )
            for s in bundle.steps
        ],
        gathered=bundle.gathered,
    )


def to_bundle(task: Task) -> Bundle:
    fields = {name: getattr(task, name) for name in _SHARED}
    fields.update({name: as_bytes(fields[name]) for name in _OPAQUE})
    if task.limits is not None:
        fields["limits"] = tuple(map(_to_rule, task.limits))
    fields["on_failure"] = task.on_failure and to_hook(task.on_failure)
    fields["wait"] = task.wait and Wait(**asdict(task.wait))
    fields["wanted"] = task.wanted and _to_permit(task.wanted)
    fields["permits"] = tuple(map(_to_permit, task.permits))
    place = Place.FINAL if task.status.final else _PLACES.get(task.status, Place.TIMER)
    if place is Place.TIMER:
        fields["wake_at"] = task.run_at
    # Nobody holds this token, so a running task comes back when its lease ends.
    token = new_tokens(1)[0] if task.status in (Status.RUNNING, Status.COMPLETED) else None
    return Bundle(
        Record(**fields, seq=0, place=place, token=token, fair_hash=fair_hash(task.fair)),
        [Entry(e.at, e.kind, as_bytes(e.data), e.attempt, e.worker, e.started_at) for e in task.history],
        [Step(s.name, as_bytes(s.value), s.at, s.aliases, as_bytes(s.info), s.position) for s in task.steps],
        task.gathered,
        ancestors=task.ancestors,
    )


def from_hook(hook: Hook) -> _Hook:
    return _Hook(**asdict(hook))


def to_hook(hook: _Hook) -> Hook:
    return Hook(**asdict(hook))


def _from_permit(permit: Permit) -> _Permit:
    return _Permit(permit.step, list(map(_from_rule, permit.limits)), float(permit.cost))


def _to_permit(permit: _Permit) -> Permit:
    return Permit(permit.step, tuple(map(_to_rule, permit.limits)), permit.cost)


def from_log_page(page: LogPage) -> Log:
    items = [_LogItem(item.at, as_text(item.data), item.expires_at) for item in page.items]
    after = page.items[0].position - 1 if page.items else page.dropped
    return Log(page.log.name, after, items, page.log.task_id or None)


def to_log_page(log: Log) -> LogPage:
    items = [
        LogItem(position, item.at, item.expires_at, as_bytes(item.data))
        for position, item in enumerate(log.items, log.after + 1)
    ]
    return LogPage(LogId(log.task or "", log.name), items, dropped=log.after, last=log.after + len(items))


def _from_rule(rule: Rule) -> _Rule:
    return _Rule(rule.key, rule.concurrency, float(rule.rate), rule.per, float(rule.burst))


def _to_rule(rule: _Rule) -> Rule:
    return Rule(**asdict(rule))


def from_limit_state(state: LimitState) -> Limit:
    override, declared = (_from_rule(rule) if rule else None for rule in (state.override, state.declared))
    return Limit(_from_rule(state.rule), float(state.tokens), state.at, state.held_until, override, declared)


def to_limit_state(limit: Limit) -> LimitState:
    override, declared = (_to_rule(rule) if rule else None for rule in (limit.override, limit.declared))
    return LimitState(
        _to_rule(limit.rule),
        0,
        limit.tokens,
        limit.at,
        limit.held_until,
        override=override,
        declared=declared,
    )


def write(line: Line) -> str:
    return json.dumps({_KEYS[type(line)]: msgspec.to_builtins(line)}, separators=(",", ":")) + "\n"


def read(texts: Iterable[str]) -> Iterator[Line]:
    """Yield the lines of an export. Raises `InvalidTask` at a damaged line, or if the end is missing."""
    begun, ended, tasks, number = False, False, 0, 0
    for number, text in enumerate(texts, 1):
        if not text.strip():
            continue
        try:
            line = _parse(text, first=not begun)
            if ended or (begun and isinstance(line, Header)):
                raise ValueError("a file holds one export; import each by itself")
            if isinstance(line, End) and line.tasks != tasks:
                raise ValueError(f"the export had {line.tasks:,} tasks, but {tasks:,} are above this line")
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise InvalidTask(f"line {number}: {error}") from None
        begun, ended, tasks = True, isinstance(line, End), tasks + isinstance(line, Task)
        yield line
    if not ended:
        raise InvalidTask(f"line {number + 1}: the file is {'cut short' if begun else 'empty'}; export again")


def _parse(text: str, first: bool) -> Line:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}: {error.msg}") from None
    single = isinstance(value, dict) and len(value) == 1
    key, body = value.popitem() if single else ("", value)
    if first and not (key == "dibs_export" and isinstance(body, dict)):
        raise ValueError("`dibs export` did not write this file; for new tasks use `dibs enqueue --from`")
    if first and (version := body.get("version")) not in _READABLE:
        raise ValueError(f"its format is version {shown(version)}, not 1 or {VERSION}; upgrade dibs")
    if key not in _KINDS:
        raise ValueError(f"expected an object with one of the keys {', '.join(_KINDS)}")
    line: Line = msgspec.convert(body, _KINDS[key])
    # Not every text stands for bytes, and that must show before anything is stored.
    for opaque in _opaque_texts(line):
        as_bytes(opaque)
    return line


def _opaque_texts(line: Line) -> list[str | None]:
    if isinstance(line, Log):
        return [item.data for item in line.items]
    if isinstance(line, StatsHistory):
        return [line.samples]
    if not isinstance(line, Task):
        return [line.cursor] if isinstance(line, Schedule) else []
    own = [getattr(line, name) for name in _OPAQUE]
    steps = [text for step in line.steps for text in (step.value, step.info)]
    return [*own, *(entry.data for entry in line.history), *steps]
