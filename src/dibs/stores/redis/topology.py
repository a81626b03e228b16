"""Finding the primary that holds a namespace, by asking sentinels or the nodes of a cluster."""

from __future__ import annotations

import binascii
import time
from abc import ABC, abstractmethod

from msgspec.structs import replace

from dibs.errors import ConfigError, DibsError, StoreUnavailable
from dibs.stores.redis import failures
from dibs.stores.redis.address import Address, Deployment, Place
from dibs.stores.redis.connection import Connection

_SLOTS = 16_384


class Locator(ABC):
    """Asks one guide after another. A race between threads changes only who is asked first."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._guides = deployment.seeds

    def locate(self, deadline: float) -> Address:
        errors: list[DibsError] = []
        guides = self._guides
        for guide in guides:
            left = deadline - time.monotonic()
            if left <= 0:
                errors.append(StoreUnavailable(f"{self._deployment.server.shown} did not answer in time"))
                break
            try:
                # A guide that never answers must leave time for the next, and for the call itself.
                host, port = self._consult(guide, deadline - left * (2 / 3 if len(guides) > 1 else 0))
            except DibsError as error:
                errors.append(error)
                self._guides = (*(other for other in self._guides if other != guide), guide)
            else:
                return replace(self._deployment.server, host=host, port=port)
        # The set-up is surely wrong only if every guide says so.
        if all(isinstance(error, ConfigError) for error in errors):
            raise errors[0]
        raise StoreUnavailable("; ".join(dict.fromkeys(map(str, errors))))

    def doubt(self) -> None:
        """The last answer led nowhere. Its guide may be cut off from the rest, so ask another next."""
        first, *others = self._guides
        self._guides = (*others, first)

    def _consult(self, guide: Place, deadline: float) -> Place:
        address = replace(self._deployment.guide, host=guide[0], port=guide[1])
        try:
            connection = Connection(address, deadline)
            try:
                return self._ask(connection, guide, deadline)
            finally:
                connection.close()
        except failures.FAULTS as error:
            raise failures.from_guide(error, self._deployment) from None

    @abstractmethod
    def _ask(self, connection: Connection, guide: Place, deadline: float) -> Place: ...


class Sentinels(Locator):
    def _ask(self, connection: Connection, guide: Place, deadline: float) -> Place:
        found = connection.call(deadline, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._deployment.service)
        if not found:
            raise ConfigError(
                f"url: the sentinels of {self._deployment.server.shown} watch no primary of that name; "
                "use the name in their 'sentinel monitor' line"
            )
        return found[0].decode(), int(found[1])


class Cluster(Locator):
    def __init__(self, deployment: Deployment, tag: str) -> None:
        super().__init__(deployment)
        self._slot = binascii.crc_hqx(tag.encode(), 0) % _SLOTS

    def _ask(self, connection: Connection, guide: Place, deadline: float) -> Place:
        primary, members = None, dict.fromkeys(self._deployment.seeds)
        for first, last, *nodes in connection.call(deadline, "CLUSTER", "SLOTS"):
            # A node without a host is reached at the same one as the node that was asked.
            places = [((host or b"").decode() or guide[0], port) for host, port, *_ in nodes]
            members.update(dict.fromkeys(places))
            if first <= self._slot <= last:
                primary = places[0]
        if primary is None:
            raise StoreUnavailable(f"no node of {self._deployment.server.shown} serves slot {self._slot}")
        # The seeds may all die, so the other nodes become guides too.
        self._guides = tuple(dict.fromkeys([*(old for old in self._guides if old in members), *members]))
        return primary


def locator(deployment: Deployment, tag: str) -> Locator | None:
    """None if the URL names the server itself."""
    if deployment.kind == "sentinel":
        return Sentinels(deployment)
    return Cluster(deployment, tag) if deployment.kind == "cluster" else None
