import pytest
import sentry_sdk
from sentry_sdk.scope import use_isolation_scope

from tests.contrib.sentry import recording


@pytest.fixture
def sentry(tmp_path):
    """Returns a function that sets Sentry up in this process, and returns the path of what is sent."""

    def init(**options):
        # The default integrations patch the standard library for good, which other tests must not meet.
        recording.init(tmp_path / "sent", default_integrations=False, **options)
        return tmp_path / "sent"

    with use_isolation_scope(sentry_sdk.Scope()):
        yield init
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)
