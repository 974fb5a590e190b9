"""Interleaved timing of several candidates."""

import statistics
import time
from collections.abc import Callable


def measure_median_seconds(
    *candidates: Callable[[], object], round_count: int = 5, is_warm: bool = False
) -> list[float]:
    """Return each candidate's median wall time over `round_count` interleaved rounds.

    Unless `is_warm`, one more round comes first and is discarded.
    """
    seconds: list[list[float]] = [[] for _ in candidates]
    for _ in range(round_count + (not is_warm)):
        for candidate, samples in zip(candidates, seconds, strict=True):
            started = time.perf_counter()
            candidate()
            samples.append(time.perf_counter() - started)
    return [statistics.median(samples[-round_count:]) for samples in seconds]
