"""Test hosts on one machine, and partitions between them.

Each host is a network namespace, joined by a veth pair to a bridge that has a namespace of its own. None has
a route out, and every `ip` and `nft` command runs inside one of them, so the machine's own network is never
touched. The namespaces have no names: the kernel removes each when its last process and descriptor are gone.
"""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_THIS_THREAD = "/proc/thread-self/ns/net"
_BRIDGE = "bridge"
_SERVER = "server"  # As `history.SERVER`. The reaper runs this file alone, so it imports nothing of ours.


def obstacle():
    """Why this machine cannot make test hosts, or None if it can."""
    if sys.platform != "linux":
        return "they need Linux"
    if os.geteuid():
        return "they need root"
    try:
        with Network([]):
            return None
    except OSError as error:
        return str(error)


class Network:
    """A host for the server, and one for each of `seats`."""

    def __init__(self, seats):
        # Each host's number is the end of its address, and of the name of its port on the bridge.
        self._numbers = {host: number for number, host in enumerate([_SERVER, *seats], 1)}
        self._namespaces = {}
        self._undo = contextlib.ExitStack()
        self._drops = []

    @property
    def dropped(self):
        """How many packets the faults have dropped."""
        return sum(self._drops)

    def __enter__(self):
        with self._undo:
            for host in (_BRIDGE, *self._numbers):
                self._namespaces[host] = _new_namespace()
                self._undo.callback(os.close, self._namespaces[host])
            self._connect()
            self._start_reaper()
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    @contextlib.contextmanager
    def visiting(self, host):
        """Move this thread to a host. The threads and processes that it starts stay there."""
        with _coming_back():
            _libc("setns", self._namespaces[host], _CLONE_NEWNET)
            yield

    def address(self, host):
        return f"192.0.2.{self._numbers[host]}"  # This range is reserved for examples.

    def on(self, host):
        """The words that make a command run on this host, in the same process."""
        return [_program("nsenter"), f"--net={self._path(host)}"]

    @contextlib.contextmanager
    def dropping(self, host, *, sent=True, received=True, percent=100):
        """Drop packets from or to a host. Nobody is told, and ARP passes, so no connection fails at once."""
        port = self._port(host)
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        sides = ["iifname"] * sent + ["oifname"] * received
        self._nft(
            f"add rule bridge chaos {port} {side} {port} ether type ip {chance} counter drop"
            for side in sides
        )
        try:
            yield
        finally:
            rules = self._nft([f"list chain bridge chaos {port}"])
            self._nft([f"flush chain bridge chaos {port}"])
            self._drops += map(int, re.findall(r"packets (\d+)", rules))

    def _connect(self):
        links = ["link add name switch type bridge", "link set dev switch up"]
        for host in self._numbers:
            port = self._port(host)
            links.append(f"link add name {port} type veth peer name eth0 netns {self._path(host)}")
            links.append(f"link set dev {port} master switch up")
        self._ip(_BRIDGE, links)
        for host in self._numbers:
            address = f"address add {self.address(host)}/24 dev eth0"
            self._ip(host, [address, "link set dev eth0 up", "link set dev lo up"])
        hook = "{ type filter hook forward priority 0; }"
        chains = (f"add chain bridge chaos {self._port(host)} {hook}" for host in self._numbers)
        self._nft(["add table bridge chaos", *chains])

    def _start_reaper(self):
        """If this process is killed, those on its hosts would keep the namespaces alive."""
        descriptors = list(self._namespaces.values())
        reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), *map(str, descriptors)],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            process_group=0,
        )
        self._undo.enter_context(reaper)

    def _port(self, host):
        return f"port{self._numbers[host]}"

    def _path(self, host):
        return f"/proc/{os.getpid()}/fd/{self._namespaces[host]}"

    def _ip(self, host, lines):
        return self._run(host, [_program("ip"), "-batch", "-"], lines)

    def _nft(self, lines):
        return self._run(_BRIDGE, [_program("nft"), "--file", "-"], lines)

    def _run(self, host, command, lines):
        script = "".join(f"{line}\n" for line in lines)
        done = subprocess.run([*self.on(host), *command], input=script, capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"{command[0]} failed: {done.stderr.strip()}")
        return done.stdout


def _program(name):
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin"):
        return path
    raise FileNotFoundError(f"{name} is not on PATH; scripts/test installs it")


def _libc(function, *arguments):
    # The `os` module has these two only from Python 3.12.
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(f"{function} failed: {os.strerror(ctypes.get_errno())}")


@contextlib.contextmanager
def _coming_back():
    with open(_THIS_THREAD) as home:
        try:
            yield
        finally:
            _libc("setns", home.fileno(), _CLONE_NEWNET)


def _new_namespace():
    with _coming_back():
        _libc("unshare", _CLONE_NEWNET)
        return os.open(_THIS_THREAD, os.O_RDONLY)


def _reap(owner, *descriptors):
    """Once the run has closed this input or died, kill what it has left on its hosts."""
    sys.stdin.read()
    ours = {os.readlink(f"/proc/self/fd/{descriptor}") for descriptor in descriptors}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if process.name != owner and os.readlink(process / "ns/net") in ours:
                os.kill(int(process.name), signal.SIGKILL)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
