"""A timeout for a transfer, which may take any time as long as it moves."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

# Less is no progress, or a peer could hold a connection for ever with a byte now and then.
PROGRESS_BYTES = 64 * 1024

OnProgress = Callable[[int], None]  # is given the number of bytes since the last time


def in_steps(on_step: Callable[[], None]) -> OnProgress:
    unreported = 0

    def count(size: int) -> None:
        nonlocal unreported
        if (unreported := unreported + size) >= PROGRESS_BYTES:
            unreported = 0
            on_step()

    return count


@contextlib.asynccontextmanager
async def stall_timeout(seconds: float) -> AsyncIterator[OnProgress]:
    """Raises TimeoutError after so long without progress."""
    async with asyncio.timeout(seconds) as timeout:

        def extend() -> None:
            with contextlib.suppress(RuntimeError):  # a request's writer may outlast the block
                timeout.reschedule(asyncio.get_running_loop().time() + seconds)

        yield in_steps(extend)
