"""Real Redis servers that work together: a primary and its replica, sentinels, and a cluster."""

import contextlib
import os
import signal

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.redis_server import RedisServer
from tests.support.waiting import free_port, wait_until

_PROMPT = ("--repl-diskless-sync", "no", "--repl-ping-replica-period", "1")


def administer(server, **options):
    retry = Retry(NoBackoff(), 0)
    return redis.Redis("127.0.0.1", server.port, socket_timeout=30, retry=retry, protocol=2, **options)


def tell(server, *words, **options):
    """The reply as the server gave it."""
    with administer(server, decode_responses=True, **options) as admin:
        admin.response_callbacks.clear()
        return admin.execute_command(*words)


def follows(replica, primary):
    def says(server, *facts):
        return all(fact in tell(server, "INFO", "replication") for fact in facts)

    with contextlib.suppress(redis.BusyLoadingError, redis.ConnectionError):
        linked = says(replica, "master_link_status:up", f"master_port:{primary.port}")
        return linked and says(primary, "state=online")
    return False


def leads(server):
    # A sentinel cuts every client of the server that it promotes, this one included.
    with contextlib.suppress(redis.ConnectionError):
        return tell(server, "ROLE")[0] == "master"
    return False


@contextlib.contextmanager
def frozen(server):
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        os.waitpid(server.process.pid, os.WUNTRACED)
        yield
    finally:
        os.kill(server.process.pid, signal.SIGCONT)


def replicated(stack, folder, program="redis-server"):
    primary = stack.enter_context(RedisServer(folder / "first", *_PROMPT, program=program))
    options = (*_PROMPT, "--replicaof", "127.0.0.1", primary.port)
    replica = stack.enter_context(RedisServer(folder / "second", *options, program=program))
    wait_until(lambda: follows(replica, primary))
    return primary, replica


class Sentinel(RedisServer):
    READY = "+monitor"

    def __init__(self, folder, primary, *lines):
        super().__init__(folder)
        self.lines = [
            f"sentinel monitor main 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds main 1500",
            "sentinel failover-timeout main 5000",
            *lines,
        ]

    def _options(self):
        settings = self.folder / "sentinel.conf"
        settings.write_text("\n".join([f"port {self.port}", "bind 127.0.0.1", *self.lines, ""]))
        return [str(settings), "--sentinel", "--dir", str(self.folder)]


class Watched:
    """A primary and its replica under a sentinel. The URL's first seed is dead."""

    def __init__(self, stack, folder):
        self.primary, self.replica = replicated(stack, folder)
        self.sentinel = stack.enter_context(Sentinel(folder / "sentinel", self.primary))
        self.url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{self.sentinel.port}/main"
        wait_until(lambda: any("ok" in one for one in tell(self.sentinel, "SENTINEL", "REPLICAS", "main")))

    def crash_primary(self):
        """Returns once the replica has taken over, and the old primary follows it."""
        self.primary.kill()
        wait_until(lambda: leads(self.replica), timeout=90)
        self.primary, self.replica = self.replica, self.primary
        self.replica.extra_args += ["--replicaof", "127.0.0.1", str(self.primary.port)]
        self.replica.start()


class Cluster:
    """Three shards. The first has a replica, and the slot of the namespace "dibs"."""

    def __init__(self, stack, folder):
        options = (*_PROMPT, "--cluster-enabled", "yes", "--cluster-node-timeout", 1500)
        options += ("--cluster-replica-validity-factor", 0, "--cluster-allow-replica-migration", "no")
        buses = [free_port() for _ in range(4)]
        self.nodes = [
            stack.enter_context(RedisServer(folder / f"node{bus}", *options, "--cluster-port", bus))
            for bus in buses
        ]
        self.primary, *self.others, self.replica = self.nodes
        self.slot = tell(self.primary, "CLUSTER", "KEYSLOT", "{dibs}")
        shares = [(self.slot, self.slot), (0, self.slot - 1), (self.slot + 1, 16_383)]
        for epoch, (node, share) in enumerate(zip(self.nodes, shares, strict=False), 1):
            tell(node, "CLUSTER", "SET-CONFIG-EPOCH", epoch)
            tell(node, "CLUSTER", "ADDSLOTSRANGE", *share)
        for at, node in enumerate(self.nodes):
            for other, bus in zip(self.nodes[:at], buses, strict=False):
                tell(node, "CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        wait_until(lambda: self.name(self.primary) in tell(self.replica, "CLUSTER", "NODES"))
        tell(self.replica, "CLUSTER", "REPLICATE", self.name(self.primary))
        wait_until(lambda: follows(self.replica, self.primary) and all(map(self._settled, self.nodes)))
        self.url = f"redis+cluster://127.0.0.1:{free_port()},127.0.0.1:{self.others[0].port}"

    def _settled(self, node):
        well = "cluster_state:ok" in tell(node, "CLUSTER", "INFO")
        return well and f"slave {self.name(self.primary)}" in tell(node, "CLUSTER", "NODES")

    def name(self, node):
        return tell(node, "CLUSTER", "MYID")

    def crash_primary(self):
        """Returns once the replica has taken over, and the old primary is back."""
        self.primary.kill()
        wait_until(lambda: leads(self.replica), timeout=90)
        self.primary, self.replica = self.replica, self.primary
        self.replica.start()
