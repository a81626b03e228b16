import signal

import pytest

from dibs.cli import COMMANDS
from dibs.client import session
from tests.support.waiting import free_port

SECRET_URL = "rediz://ann:hunter2@127.0.0.1/0"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_the_shared_options(local_cli, command):
    text = local_cli(command, "--help").stdout
    assert all(option in text for option in ("--url", "--namespace", "--json"))


def test_a_mistyped_command_gets_a_suggestion(local_cli):
    assert "Did you mean 'stats'?" in local_cli("stast", status=2).stderr


def test_claim_imports_no_other_command_and_no_rich(local_cli):
    _, log = local_cli.start("claim", env={"PYTHONVERBOSE": "1"}).communicate()
    assert "import 'dibs.cli.claims'" in log
    assert not any(f"import '{name}'" in log for name in ("rich", "redis", "dibs.cli.show", "dibs.cli.demo"))


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["list", "--url", SECRET_URL], 1),
        (["demo", "--url", SECRET_URL], 1),
        (["list", SECRET_URL], 2),
        (["show", SECRET_URL], 1),
        (["show", SECRET_URL.replace("hunter2", "hunter2" * 20)], 1),
        (["list", "--status", SECRET_URL], 2),
        ([SECRET_URL], 2),
    ],
)
def test_no_error_shows_a_password(local_cli, args, status):
    for form in (args, [*args, "--json"]):
        text = local_cli(*form, status=status).output
        assert "127.0.0.1" in text and "hunter2" not in text


def test_a_store_that_is_down_is_a_refusal_without_the_password(local_cli, monkeypatch):
    monkeypatch.setattr(session, "DEFAULT_TIMEOUT", 0.2)
    error = local_cli.error("stats", "--url", f"redis://ann:hunter2@127.0.0.1:{free_port()}/0")
    assert error["type"] == "StoreUnavailable" and "hunter2" not in error["message"]


def test_ctrl_c_ends_a_wait_quietly(local_cli):
    with local_cli.start("enqueue", "a", "--wait", preexec_fn=_hear_ctrl_c) as process:
        assert process.stderr.readline().startswith("Waiting for task")
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""
        # If the signal lands in an `exec`, as while an import defines a dataclass, `python -m` ends by that
        # signal whatever status it is given. A shell reports both as 130.
        assert process.wait() in (130, -signal.SIGINT)


def _hear_ctrl_c():
    # A test run that was started in the background passes on an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
