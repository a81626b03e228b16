"""Importing this makes a process that a run has started one of its members, with a witnessed store."""

import os
import threading
import traceback

from dibs.client import session
from dibs.stores import open_store
from tests.chaos.history import History
from tests.chaos.witness import Unguarded, Witness

NAME = os.environ.get("CHAOS_MEMBER")

history = History()  # A test that runs the handlers in its own process opens this itself.


def shared(name):
    """The path of a file that all members can see."""
    return history.folder / name


def is_first(name):
    """Return True to the first caller with this name, in any process."""
    if (path := shared(name)).exists():
        return False
    path.touch()
    return True


def mark(state):
    shared(f"{NAME}.{state}").touch()


def start_thread(function, *arguments):
    """If the function raises, the process ends. The run notices that, and would not notice a thread."""

    def run():
        try:
            function(*arguments)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()


def _open_witnessed(settings):
    store = open_store(settings)
    witness = Witness(Unguarded(store) if os.environ.get("CHAOS_UNGUARDED") else store, history, NAME)

    def watch():
        # Only the process that holds the leases makes exchanges, and only its stalls can cost one.
        witness.answered.wait()
        mark("ready")
        witness.keep_pulse()

    threading.Thread(target=watch, daemon=True).start()
    return witness


if NAME:
    history.open(os.environ["CHAOS_FOLDER"])
    session.open_store = _open_witnessed
