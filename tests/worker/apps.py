"""Apps that a test writes for itself, for `dibs worker` to import."""

import subprocess
import sys
import textwrap

PRELUDE = """
import asyncio, atexit, logging, logging.config, os, signal, subprocess, sys, threading, time
import dibs

app = dibs.App()

def note(event, pid=None):
    with open(os.environ["EVENTS"], "a") as events:
        events.write(f"{event} {pid or os.getpid()}\\n")

def wait_for(flag):
    while not os.path.exists(os.environ["EVENTS"] + flag):
        time.sleep(0.01)
"""


def write(folder, source):
    """`source` is a string, or a list of strings that are each indented in their own way."""
    parts = [source] if isinstance(source, str) else source
    (folder / "shop.py").write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))


def start(fleet, source, *arguments, **options):
    write(fleet.folder, source)
    return fleet.start(*arguments, target="shop:app", cwd=fleet.folder, **options)


def drain(fleet, source, *arguments, **options):
    assert start(fleet, source, "--until-idle", *arguments, **options).wait(90) == 0


def after(statements):
    """A command prefix that runs Python statements, and then becomes the command."""
    code = f"import os, signal, sys\n{statements}\nos.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-S", "-c", code]


def children_of(pid):
    rows = subprocess.run(
        ["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True
    ).stdout.splitlines()
    return [int(child) for child, parent in map(str.split, rows) if int(parent) == pid]


def descendants_of(pid):
    return [one for child in children_of(pid) for one in (child, *descendants_of(child))]
