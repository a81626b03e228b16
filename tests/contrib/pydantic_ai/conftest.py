import pydantic_ai.models
import pytest

import dibs
from dibs.testing import Harness


@pytest.fixture(autouse=True)
def _no_real_models(monkeypatch):
    monkeypatch.setattr(pydantic_ai.models, "ALLOW_MODEL_REQUESTS", False)


@pytest.fixture
def harness():
    with Harness(dibs.App()) as harness:
        yield harness
