"""Importing this makes a process one of a run's members, with a history and a witnessed store."""

import os
import threading
import traceback
from pathlib import Path

from dibs.client import session
from dibs.stores import open_store
from tests.chaos.history import History
from tests.chaos.witness import Unguarded, Witness

FOLDER = Path(os.environ["CHAOS_FOLDER"])
NAME = os.environ["CHAOS_MEMBER"]

history = History(FOLDER)


def mark(state):
    (FOLDER / f"{NAME}.{state}").touch()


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


session.open_store = _open_witnessed
