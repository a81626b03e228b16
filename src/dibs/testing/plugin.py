"""The pytest fixtures.

Every pytest run beside dibs loads this. So it imports dibs only when a fixture is used, and is also
installed outside the package, as `_dibs_pytest`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from datetime import datetime

    from dibs import App
    from dibs.testing import Harness


@pytest.fixture
def dibs_app() -> App:
    """Return the app that `dibs_harness` runs. Override this to return your own."""
    from dibs import App

    return App()


@pytest.fixture
def dibs_start() -> datetime | None:
    """Return where the clock of `dibs_harness` starts. Override this to return an aware datetime."""
    return None


@pytest.fixture
def dibs_harness(dibs_app: App, dibs_start: datetime | None) -> Iterator[Harness]:
    """Return an open `Harness`, which runs `dibs_app` on an empty store in memory."""
    from dibs.testing.harness import Harness

    with Harness(dibs_app, start=dibs_start) as harness:
        yield harness
