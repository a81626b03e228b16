"""The app that supervised workers run. It writes what happens to the file that $EVENTS names."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
import time

import dibs

app = dibs.App()
hoard = []


def note(event, pid=None):
    with open(os.environ["EVENTS"], "a") as events:
        events.write(f"{event} {pid or os.getpid()}\n")


def wait_for(flag):
    while not os.path.exists(os.environ["EVENTS"] + flag):
        time.sleep(0.01)


@app.on_startup
def connect():
    if os.path.exists(os.environ["EVENTS"] + "broken"):
        note("broken")
        raise RuntimeError("no database")
    note("startup")
    if os.path.exists(os.environ["EVENTS"] + "slow_startup"):
        wait_for("go")


@app.on_shutdown
async def disconnect():
    note("shutdown")
    if os.path.exists(os.environ["EVENTS"] + "slow_shutdown"):
        wait_for("go")


@app.task
def quick(label="quick"):
    note(label)
    return os.getpid()


@app.task(backoff=0)
def stubborn(label="stubborn"):
    """Runs until the test lets it go, whatever it is told."""
    note(label)
    wait_for("go")
    note("ended")
    return os.getpid()


@app.task(backoff=0)
def polite():
    note("polite")
    while not (dibs.context().cancelled or os.path.exists(os.environ["EVENTS"] + "go")):
        time.sleep(0.01)
    note("ended")
    return dibs.context().attempt


@app.task
def hog(seconds):
    note("hog")
    ctypes.PyDLL(None).sleep(seconds)


@app.task
async def block_loop(seconds):
    note("block_loop")
    time.sleep(seconds)


def sleeper():
    process = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    note("subprocess", process.pid)
    return process


@app.task(max_attempts=1)
def shell_out():
    sleeper().wait()


@app.task(max_attempts=1)
async def ashell_out():
    sleeper()
    await asyncio.Event().wait()


@app.task(timeout=0.05)
async def timed_shell_out():
    await ashell_out()


@app.task
def become_another_program():
    note("exec")
    os.execvp("sleep", ["sleep", "600"])


@app.task
def fork(code):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return None if code is None else sys.exit(code)


@app.task
def terminate_subprocess():
    process = sleeper()
    process.terminate()
    return process.wait()


@app.task
def suicide():
    wait_for("die")
    note("suicide")
    signal.raise_signal(signal.SIGSEGV)  # os.kill may strike another thread, after this one has returned


@app.task(isolate=True)
def alone(forever=False):
    note("alone")
    time.sleep(600 * forever)
    return os.getpid()


@app.task
def leak(megabytes):
    hoard.append(os.urandom(1 << 20) * megabytes)
    return os.getpid()


@app.task(max_attempts=1)
def shout(text):
    logging.getLogger("shop").warning("said %s", text)
    raise ValueError(text)


@app.task
def echo(text):
    return text


@app.task
def megabyte():
    note("megabyte")
    return "x" * 1_000_000
