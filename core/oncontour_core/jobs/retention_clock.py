"""The time that counts towards retention, whatever the system clock does.

The gateway reads the system clock every second, and stores a reading every minute. A large gap
between two readings is a step: the clock was set, or the service was stopped, and nothing tells
which. A step does not count as elapsed time, so it never makes data expire early.
"""

import threading
import time
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from sqlalchemy import func, insert, select, update
from sqlalchemy.exc import OperationalError

from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import audit, retention_clock
from oncontour_core.logs import get_logger

_log = get_logger(__name__)

DAY_SECONDS = 86_400

_SAVE_INTERVAL_SECONDS = 60
_MIN_TOLERANCE_SECONDS = 3600
_TOLERANCE_FRACTION = 0.25  # of the retention period: by default, a weekend's shutdown counts

_save_lock = threading.Lock()


class ClockStep(NamedTuple):
    """A gap between two clock readings that does not count as elapsed time."""

    size_seconds: float
    """Negative if the clock went back."""
    age_seconds: float
    """The time that has counted since."""


@dataclass(frozen=True)
class RetentionClock:
    """A reading of the system clock, with the steps before it."""

    now: float
    """The system clock, in seconds since 1970."""
    tolerance_seconds: float
    """The largest gap between two readings that counts as elapsed time."""
    steps: tuple[ClockStep, ...]
    """Oldest first."""

    def get_window(self, period_seconds: float) -> tuple[float, float]:
        """Return the least and greatest timestamp that the last `period_seconds` can have had."""
        offsets = self._get_offsets(period_seconds)
        return (
            self.now - period_seconds - max(offsets),
            self.now + self.tolerance_seconds - min(offsets),
        )

    def get_skipped_seconds(self, period_seconds: float) -> float:
        """Return by how much steps within the last `period_seconds` postpone expiry."""
        return max(self._get_offsets(period_seconds))

    def _get_offsets(self, period_seconds: float) -> list[float]:
        """Return the sum of all later steps, for each interval between the steps of the period."""
        sizes = [step.size_seconds for step in self.steps if step.age_seconds < period_seconds]
        return list(accumulate(reversed(sizes), initial=0.0))


def read_clock(store: Store) -> RetentionClock:
    """Read the system clock, and store the reading if it is a step or a minute has passed."""
    period_seconds = store.settings.image_retention_days * DAY_SECONDS
    tolerance_seconds = max(period_seconds * _TOLERANCE_FRACTION, _MIN_TOLERANCE_SECONDS)
    with store.engine.connect() as connection:
        row = connection.execute(select(retention_clock)).first()
        checked_at = row.checked_at if row else connection.scalar(select(func.max(audit.c.at)))
    now = time.time()
    gap_seconds = 0 if checked_at is None else now - checked_at
    steps = [ClockStep(*step) for step in row.steps] if row else []
    is_step = abs(gap_seconds) > tolerance_seconds
    if is_step:
        _log.warning("clock_stepped", seconds=round(gap_seconds))
        steps.append(ClockStep(gap_seconds, 0))
    else:
        steps = [
            ClockStep(size_seconds, age_seconds + gap_seconds)
            for size_seconds, age_seconds in steps
            if age_seconds < max(period_seconds, DAY_SECONDS)
        ]
    clock = RetentionClock(now, tolerance_seconds, tuple(steps))
    if row is None or abs(gap_seconds) >= _SAVE_INTERVAL_SECONDS:
        try:
            _save_clock(store, clock)
        except OperationalError:  # on a full disk, retention must still free space
            _log.exception("clock_not_saved")
    return clock


def _save_clock(store: Store, clock: RetentionClock) -> None:
    values = {"id": 1, "checked_at": clock.now, "steps": clock.steps}
    with _save_lock, store.engine.begin() as connection:
        if not connection.execute(update(retention_clock).values(values)).rowcount:
            connection.execute(insert(retention_clock).values(values))
