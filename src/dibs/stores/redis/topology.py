"""Finding the primary that holds a namespace, by asking sentinels or the nodes of a cluster.

redis-py's `Sentinel` and `RedisCluster` keep to no deadline, and send commands that the manual's
permissions do not allow. So the one command that is needed goes over a bare connection.
"""

from __future__ import annotations

import time

from redis.crc import key_slot

from dibs.errors import ConfigError, DibsError, StoreUnavailable
from dibs.stores.redis import errors
from dibs.stores.redis.address import Address, Node
from dibs.stores.redis.connection import Connection, connect


class Discovery:
    """Asks one node after another. A race between threads changes only which is asked first."""

    def __init__(self, address: Address, tag: str) -> None:
        self._address = address
        self._slot = key_slot(tag.encode())
        self._nodes = address.nodes

    def find_primary(self, deadline: float) -> Node:
        problems: list[Exception] = []
        nodes = self._nodes
        for node in nodes:
            # A node that never answers must leave time for the next, and for the call itself.
            reserve = (deadline - time.monotonic()) * 2 / 3 if len(nodes) > 1 else 0
            try:
                return self._ask(node, deadline - reserve)
            except errors.FAULTS as error:
                problems.append(errors.from_discovery(error, self._address))
            except DibsError as error:
                problems.append(error)
            self._nodes = (*(other for other in self._nodes if other != node), node)
        # The set-up is surely wrong only if every node says so.
        if all(isinstance(error, ConfigError) for error in problems):
            raise problems[0]
        raise StoreUnavailable("; ".join(dict.fromkeys(map(str, problems))))

    def rotate(self) -> None:
        """Ask another node next. The one whose answer led nowhere may be cut off from the rest."""
        first, *others = self._nodes
        self._nodes = (*others, first)

    def _ask(self, node: Node, deadline: float) -> Node:
        address, sentinel = self._address, self._address.kind == "sentinel"
        options = address.sentinel_options if sentinel else address.options
        connection = connect(address, node, options, deadline)
        try:
            if sentinel:
                return self._ask_sentinel(connection, deadline)
            return self._ask_cluster(connection, node[0], deadline)
        finally:
            connection.close()

    def _ask_sentinel(self, connection: Connection, deadline: float) -> Node:
        found = connection.call(deadline, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._address.master_name)
        if not found:
            raise ConfigError(
                f"url: the sentinels of {self._address.shown} watch no primary of that name; "
                "use the name in their 'sentinel monitor' line"
            )
        return found[0].decode(), int(found[1])

    def _ask_cluster(self, connection: Connection, asked_host: str, deadline: float) -> Node:
        primary, members = None, list(self._address.nodes)
        for first, last, *servers in connection.call(deadline, "CLUSTER", "SLOTS"):
            # A node without a host is reached at the same one as the node that was asked.
            shard = [((host or b"").decode() or asked_host, port) for host, port, *_ in servers]
            members += shard
            if first <= self._slot <= last:
                primary = shard[0]
        if primary is None:
            raise StoreUnavailable(f"no node of {self._address.shown} serves slot {self._slot}")
        # The nodes in the URL may all die, so the others are asked too from now on.
        self._nodes = tuple(dict.fromkeys([*(old for old in self._nodes if old in members), *members]))
        return primary
