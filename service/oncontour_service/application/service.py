"""The state that the operations share."""

from dataclasses import dataclass
from functools import cached_property

from oncontour_core.jobs.store import Store
from oncontour_service.application.job_waiter import JobCompletionWaiter
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.settings import ServiceSettings


@dataclass(frozen=True)
class Service:
    """A running service's settings, store and series assembler."""

    settings: ServiceSettings
    store: Store
    assembler: SeriesAssembler

    @cached_property
    def job_waiter(self) -> JobCompletionWaiter:
        """The waiter that all synchronous uploads share."""
        return JobCompletionWaiter(self.store)
