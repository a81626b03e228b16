"""The store's side of the evidence. It is written before anything is checked, so it can be checked again."""

import msgspec

from dibs.core.records import Bundle
from tests.chaos.evidence import Evidence, kept
from tests.chaos.history import ACCOUNTS, EPOCH, Found, Logged, Ordered, Published, Streamed, read
from tests.stores import sql

_TASKS = "tasks.msgpack"  # pages of tasks as the store dumps them, each after its length
_FACTS = "facts.json"


class Facts(msgspec.Struct):
    """What the run itself knows."""

    store: str
    partitions: str = ""  # what became of them, in words
    faults: list[str] = []  # the kind of each, not counting the opening
    failure: str | None = None  # why the run broke off
    balance: int | None = None
    seconds: float = 0
    epoch: int = EPOCH


def save_tasks(folder, store):
    """Return the tasks that there is more to read about."""
    after, notable = 0, []
    with (folder / _TASKS).open("wb") as file:
        while bundles := store.dump(after, 500):
            page = msgspec.msgpack.encode(bundles)
            file.write(len(page).to_bytes(4) + page)
            notable += (b.record for b in bundles if b.record.name in ("narrator", "flow"))
            after = bundles[-1].record.seq
    return notable


def closing_events(folder, client, notable):
    """What each channel and each finished stream holds, what each tag finds, and the program's own rows."""
    for channel in {event.channel for event in read(folder, only=Published)}:
        yield Logged(channel, [message.value for message in client.read(channel)])
    for task in notable:
        if task.name == "narrator" and task.status.final:
            yield Streamed(task.id, [chunk.value for chunk in client.stream(task.id)], live=False)
        elif task.name == "flow":
            tag = f"run:{msgspec.json.decode(task.payload)['label']}"
            yield Found(tag, [found.id for found in client.list(tag=tag)])
    if not (url := client._session.settings.url).startswith("redis"):
        yield from (Ordered(label, kept=True) for (label,) in ask(url, "SELECT label FROM orders"))


def make_tables(url):
    ask(url, "CREATE TABLE account (number integer PRIMARY KEY, balance integer)")
    ask(url, f"INSERT INTO account VALUES {', '.join(f'({number}, 0)' for number in range(ACCOUNTS))}")
    ask(url, "CREATE TABLE orders (label text)")


def balance(url):
    return ask(url, "SELECT sum(balance) FROM account")[0][0]


def ask(url, statement):
    connection = sql.connect(url)
    try:
        cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else []
        connection.commit()
        return rows
    finally:
        connection.close()


def save_facts(folder, facts):
    (folder / _FACTS).write_bytes(msgspec.json.encode(facts))


def load(folder):
    """Return the `Facts` and the `Evidence` that a run has left in this folder."""
    facts = msgspec.json.decode((folder / _FACTS).read_bytes(), type=Facts)
    tasks = (kept(bundle, facts.epoch) for page in _pages(folder) for bundle in page)
    return facts, Evidence(tasks, read(folder), facts.balance, locks=facts.store != "redis")


def _pages(folder):
    decoder = msgspec.msgpack.Decoder(list[Bundle])
    with (folder / _TASKS).open("rb") as file:
        while size := int.from_bytes(file.read(4)):
            yield decoder.decode(file.read(size))
