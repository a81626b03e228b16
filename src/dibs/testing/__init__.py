"""Test an app's handlers on the real engine, with a clock that moves only when told."""

from dibs.testing.harness import Harness, HasReturnValue

__all__ = ["Harness", "HasReturnValue"]
