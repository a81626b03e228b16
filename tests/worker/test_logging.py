"""The app's logging is kept, each line appears once, and failures always show."""

import json
import logging
import re
import select

import pytest

import dibs
from dibs.core.exchange import Job
from dibs.worker import log_formats, log_setup
from tests.worker import apps

pytestmark = pytest.mark.stores("sqlite")

BASIC = "logging.basicConfig(level='INFO', format='mine %(message)s')"
DICT = """logging.config.dictConfig({
    "version": 1, "formatters": {"f": {"format": "mine %(message)s"}},
    "handlers": {"h": {"class": "logging.StreamHandler", "formatter": "f"}},
    "root": {"handlers": ["h"], "level": "INFO"}})"""
OWN = """log, own = logging.getLogger("shop"), logging.StreamHandler()
own.setFormatter(logging.Formatter("mine %(message)s")); log.addHandler(own); log.setLevel("INFO")"""
FILE_CONFIG = """import io; logging.config.fileConfig(io.StringIO(
    "[loggers]\\nkeys=root\\n[handlers]\\nkeys=h\\n[formatters]\\nkeys=f\\n"
    "[logger_root]\\nlevel=INFO\\nhandlers=h\\n[handler_h]\\nclass=StreamHandler\\nformatter=f\\n"
    "[formatter_f]\\nformat=mine %(message)s"))"""
DJANGO = """from django.conf import settings; from django.utils.log import configure_logging
settings.configure(); configure_logging("logging.config.dictConfig", {
    "version": 1, "formatters": {"f": {"format": "mine %(message)s"}},
    "filters": {"debug": {"()": "django.utils.log.RequireDebugTrue"}},
    "handlers": {"h": {"class": "logging.StreamHandler", "formatter": "f"},
                 "debug": {"class": "logging.StreamHandler", "filters": ["debug"]}},
    "root": {"handlers": ["debug"]}, "loggers": {"shop": {"handlers": ["h"], "level": "INFO"}}})"""


def run(client, fleet, set_up, when, *flags):
    client.enqueue("work")
    source = f"""
        def set_up(now):
            if now == {when!r}:
                exec({set_up!r})

        set_up("import")
        app.on_startup(lambda: set_up("startup"))

        @app.task
        def work():
            set_up("handler")
            logging.getLogger("shop").info("parcel packed")
            raise dibs.Fatal("the ledger is locked")
    """
    apps.drain(fleet, source, *flags)
    assert fleet.log.count("is a dead letter") == 1
    return [line for line in fleet.log.splitlines() if "parcel packed" in line]


@pytest.mark.parametrize(
    ("set_up", "when", "flags"),
    [
        pytest.param(BASIC, "startup", [], id="basicConfig"),
        pytest.param(DICT, "import", ["--quiet"], id="dictConfig"),
        pytest.param(FILE_CONFIG, "handler", ["--processes=0"], id="fileConfig"),
        pytest.param(OWN, "handler", ["--processes=0"], id="own handler"),
        pytest.param(DJANGO, "import", ["--processes=0"], id="Django"),
    ],
)
def test_a_line_appears_once_in_the_apps_format(client, fleet, set_up, when, flags):
    assert run(client, fleet, set_up, when, *flags) == ["mine parcel packed"]


@pytest.mark.parametrize(
    "set_up",
    [
        f"{BASIC}; logging.root.handlers[0].setLevel('CRITICAL')",
        f"{BASIC}; logging.disable()",
        "logging.root.addHandler(logging.Handler())\nlogging.getLogger('shop').disabled = True",  # It raises.
    ],
)
def test_a_failure_shows_whatever_the_app_has_set_up(client, fleet, set_up):
    assert run(client, fleet, set_up, "import", "--processes=0") == []


def test_json_keeps_the_apps_file_and_writes_each_line_once(client, fleet):
    set_up = f"logging.basicConfig(filename='shop.log')\n{OWN}"
    assert len(run(client, fleet, set_up, "import", "--json")) == 1
    assert all(json.loads(line)["logger"] for line in fleet.log.splitlines())
    assert "INFO:shop:parcel packed" in (fleet.folder / "shop.log").read_text()


def test_the_module_level_functions_keep_the_workers_format(client, fleet):
    (line,) = run(client, fleet, "logging.info('hello')", "handler", "--processes=0")
    assert "info    work " in line


def test_a_worker_inside_a_program_is_not_disabled_with_the_existing_loggers(app, caplog):
    app.task(name="work", max_attempts=1)(lambda: 1 / 0).enqueue()
    worker = dibs.Worker(app)
    logging.getLogger("dibs.worker").disabled = True  # as `dictConfig` does
    try:
        worker.run(until_idle=True)
    finally:
        logging.getLogger("dibs.worker").disabled = False
    assert "is a dead letter" in caplog.text


def complete(client, fleet, names, set_up="", *flags):
    """Run a task of each name, and return the lines that say so, without what differs from run to run."""
    tasks = client.enqueue_many([dibs.NewTask(name, queue='"é"\n') for name in names])
    before = len(fleet.log) if fleet.started else 0
    source = [f"for name in {set(names)!r}: app.task(name=name)(lambda: None)\n", set_up]
    apps.drain(fleet, source, "--processes=0", *flags)
    text = fleet.log[before:]
    assert all(task.id in text for task in tasks)
    lines = re.sub(r"[0-9a-f]{32}|[-\dT]*\d\d:\d\d:\d\d[.+:\d]*|(?<=pid..) \d+", "_", text).splitlines()
    return sorted(line for line in lines if " _ completed" in line)


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "JSON"])
def test_completions_read_the_same_with_and_without_records(client, fleet, flags):
    names = ["plain", 'naïve "%s" \\ {x}']
    direct = complete(client, fleet, names, "", *flags)
    keep_all = "logging.getLogger('dibs.worker').addFilter(lambda record: True)"
    assert len(direct) == 2
    assert direct == complete(client, fleet, names, keep_all, *flags)


def test_the_name_of_a_completed_task_stays_text(client, fleet):
    assert complete(client, fleet, ["a\x1b[2J\nb"]) == ["    b _ completed"]
    assert "a\\x1b[2J\n" in fleet.log
    assert "\x1b" not in fleet.log


SEE = """
def see(record):
    if record.getMessage().endswith("completed"):
        note("seen")
    return record

def patch(method):
    original = getattr(logging.Logger, method)
    wrapper = lambda logger, record: original(logger, see(record))
    setattr(logging.Logger, method, __import__("functools").wraps(original)(wrapper))
"""


@pytest.mark.parametrize(
    "set_up",
    [
        "logging.getLogger('dibs.worker').addFilter(see)",
        "handler = logging.Handler(); handler.emit = see; logging.root.addHandler(handler)\n"
        "logging.root.setLevel('INFO')",
        "logging.setLogRecordFactory(lambda *given: see(logging.LogRecord(*given)))",
        "patch('callHandlers')",
        "app.on_startup(lambda: patch('callHandlers'))",
        "patch('handle')",
    ],
    ids=["filter", "handler", "factory", "patch on import", "later patch", "other patch"],
)
def test_whatever_the_app_adds_to_logging_gets_a_record_of_a_completion(client, fleet, set_up):
    client.enqueue("work")
    apps.drain(fleet, [SEE, "app.task(name='work')(lambda: None)\n", set_up], "--processes=0")
    assert len(fleet.pids("seen")) == 1


@pytest.mark.parametrize("name", ["work", "𝄞" * 200], ids=["ASCII", "wide"])
def test_completions_are_written_in_whole_lines_that_a_pipe_keeps_together(name):
    jobs = [Job(f"{n:032}", "token", 1, name, "default", b"{}", b"", 1, 3) for n in range(500)]
    text = log_formats.Readable().completions(jobs)
    writes = list(log_setup._atomic_writes(text))
    assert "".join(writes) == text
    assert all(one.endswith("\n") for one in writes)
    assert all(len(one.encode()) <= select.PIPE_BUF or one.count("\n") == 1 for one in writes)
