import pytest

MODULES = ("checks", "claims", "lines", "machine", "model", "operations", "runs", "waiters")
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in MODULES))
