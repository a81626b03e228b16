"""Finding the primary that holds a namespace, with redis-py's discovery for sentinels and for clusters."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import redis
from redis.cluster import ClusterNode, NodesManager
from redis.crc import key_slot
from redis.exceptions import RedisClusterException
from redis.sentinel import MasterNotFoundError, Sentinel

from dibs.errors import ConfigError, DibsError, StoreUnavailable
from dibs.stores.redis import errors
from dibs.stores.redis.address import Address, Node
from dibs.stores.redis.connection import connect


class Discovery:
    """Remembers which nodes to ask. A race between threads changes only their order."""

    def __init__(self, address: Address, tag: str) -> None:
        self._address = address
        self._slot = key_slot(tag.encode())
        self._nodes = address.nodes

    def find_primary(self, deadline: float) -> Node:
        # A node that never answers must leave time for the next, and for the call itself.
        share = 1 / 3 if len(self._nodes) > 1 else 1
        clients = [_Client(self._address, node, deadline, share) for node in self._nodes]
        ask = self._ask_sentinels if self._address.kind == "sentinel" else self._ask_cluster
        try:
            return ask(clients)
        except (MasterNotFoundError, RedisClusterException, IndexError):
            pass  # The IndexError comes from a cluster that has no slots yet.
        finally:
            # The nodes that failed are asked last next time.
            failed = {client.node for client in clients if client.error}
            self._nodes = tuple(sorted(self._nodes, key=lambda node: node in failed))
        problems = [client.error or self._no_primary() for client in clients]
        # The set-up is surely wrong only if every node says so.
        if all(isinstance(problem, ConfigError) for problem in problems):
            raise problems[0]
        raise StoreUnavailable("; ".join(dict.fromkeys(map(str, problems))))

    def rotate(self) -> None:
        """Ask another node first next time. The one whose answer led nowhere may be cut off from the rest."""
        first, *others = self._nodes
        self._nodes = (*others, first)

    def _ask_sentinels(self, clients: list[_Client]) -> Node:
        sentinel = _Sentinel([])
        sentinel.sentinels = list(clients)
        primary: Node = sentinel.discover_master(self._address.master_name)
        return primary

    def _ask_cluster(self, clients: list[_Client]) -> Node:
        # RedisCluster would also send COMMAND, which the manual's permissions do not allow.
        seeds = [ClusterNode(*one.node, redis_connection=one) for one in clients]  # type: ignore[no-untyped-call]
        cluster = NodesManager(seeds)
        primary = cluster.get_node_from_slot(self._slot)
        # The nodes in the URL may all die, so the others are asked too from now on.
        members = [*self._address.nodes, *((node.host, node.port) for node in cluster.nodes_cache.values())]
        self._nodes = tuple(dict.fromkeys([*(old for old in self._nodes if old in members), *members]))
        return primary.host, primary.port

    def _no_primary(self) -> DibsError:
        if self._address.kind == "cluster":
            return StoreUnavailable(f"no node of {self._address.shown} serves slot {self._slot}")
        return ConfigError(
            f"url: the sentinels of {self._address.shown} watch no primary of that name; "
            "use the name in their 'sentinel monitor' line"
        )


class _Sentinel(Sentinel):
    def check_master_state(self, state: object, service_name: str) -> bool:
        """Try a primary even if a sentinel cannot reach it. `Server.connect` checks its role."""
        return True


class _Client(redis.Redis):
    """Sends discovery's command once, over a connection with dibs's deadline and TLS settings.

    It keeps the error, because redis-py does not report whether a node was down or refused the password.
    """

    def __init__(self, address: Address, node: Node, deadline: float, share: float) -> None:
        super().__init__(protocol=2)
        self.set_response_callback("CLUSTER SLOTS", self._fill_in_hosts)
        self.node = node
        self.error: Exception | None = None
        self._address, self._deadline, self._share = address, deadline, share

    def execute_command(self, *words: Any, **options: Any) -> Any:
        address, now = self._address, time.monotonic()
        deadline = now + (self._deadline - now) * self._share
        credentials = address.sentinel_options if address.kind == "sentinel" else address.options
        try:
            with contextlib.closing(connect(address, self.node, credentials, deadline)) as connection:
                connection.send_command(*words)  # type: ignore[no-untyped-call]
                return self.parse_response(connection, words[0], **options)  # type: ignore[no-untyped-call]
        except (*errors.FAULTS, DibsError) as error:
            self.error = errors.from_discovery(error, address)
            raise redis.ConnectionError from None

    def _fill_in_hosts(self, shards: list[Any], **_: object) -> list[Any]:
        """A node that gives no host shares that of the node that was asked. redis-py 5 does not know this."""
        for _first_slot, _last_slot, *servers in shards:
            for server in servers:
                server[0] = server[0] or self.node[0]
        return shards
