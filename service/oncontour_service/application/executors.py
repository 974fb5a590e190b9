"""Threads for requests that need much memory. Their number bounds the total.

A request that waits here holds none of the threads that the other routes share.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

_SLICE_THREAD_COUNT = 4

_volume_executor = ThreadPoolExecutor(1, "volume")
_slice_executor = ThreadPoolExecutor(_SLICE_THREAD_COUNT, "slice")


async def run_volume_task[**P, T](task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a task that reads a whole scan or structure set, after all earlier ones have ended."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_volume_executor, partial(task, *args, **kwargs))


async def run_slice_task[**P, T](task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a task that reads one slice of a decoded scan. It does not wait for volume tasks."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_slice_executor, partial(task, *args, **kwargs))
