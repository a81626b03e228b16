"""The app's logging is kept, each line appears once, and failures always show."""

import json
import logging

import pytest

import dibs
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
