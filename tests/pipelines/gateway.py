"""A payment gateway that fails on request, for the tests of failed and cancelled steps."""

import asyncio

import pytest

import dibs


class Gateway:
    """Fails the first `failures[name]` calls for each name, and notes every call."""

    def __init__(self):
        self.failures, self.calls, self.paid, self.keys = {"card": 1}, [], [], set()

    def pay(self, means: str) -> str:
        self.calls.append(means)
        self.keys.add((means, dibs.context().idempotency_key))
        if self.calls.count(means) <= self.failures.get(means, 0):
            raise ConnectionError(f"{means} is down, try {self.calls.count(means)}")
        self.paid.append(means)
        return means

    async def hang_once(self, means: str) -> str:
        if means not in self.calls:
            self.calls.append(means)
            await asyncio.Event().wait()
        return self.pay(means)

    async def called(self, means):
        """Wait for a call. In a later run this returns at once, as a real reason to cancel would."""
        while means not in self.calls:
            await asyncio.sleep(0.001)


def dies(queue, ref):
    with pytest.raises(dibs.TaskFailed) as failure:
        queue.finish(ref)
    return failure.value.task


async def expire_once_called(gateway, step):
    async with asyncio.timeout(None) as timeout:

        async def expire():
            await gateway.called("card")
            await asyncio.sleep(0.05)
            timeout.reschedule(0)

        expiry = asyncio.create_task(expire())
        try:
            return await step
        finally:
            expiry.cancel()
