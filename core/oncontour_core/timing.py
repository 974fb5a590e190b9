"""The stages of the pipeline, and a timer that reports their progress."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ProgressCallback = Callable[[str, float], None]
"""Called with the current stage and its progress, from 0 to 1."""

STAGES = ("read", "prepare", "windows", "clean_up", "check", "write")


class StageTimer:
    """Measures the wall time of each stage, and passes progress to `on_progress`."""

    def __init__(self, on_progress: ProgressCallback | None = None) -> None:
        self._on_progress = on_progress
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        """Time the block as the stage `name`, and report its start."""
        self.report_progress(name, 0)
        started = time.perf_counter()
        yield
        self._seconds[name] = time.perf_counter() - started

    def report_progress(self, name: str, progress: float) -> None:
        """Report that the fraction `progress` of the stage `name` is done."""
        if self._on_progress:
            self._on_progress(name, progress)

    def get_timings(self) -> dict[str, float]:
        """Return the seconds of each completed stage, and the `total` since construction."""
        seconds = {**self._seconds, "total": time.perf_counter() - self._started}
        return {name: round(value, 3) for name, value in seconds.items()}
