"""Creating jobs. Uploads, assembled series and reruns all go through `submit_job`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from oncontour_core.files import sync_directory
from oncontour_core.jobs import incoming_series, transitions
from oncontour_core.jobs.data_directory import create_directory, link_or_copy_file
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.records import JobParameters
from oncontour_core.jobs.series_summary import SeriesSummary
from oncontour_core.jobs.store import Store


@dataclass(frozen=True, kw_only=True)
class JobSpec(JobParameters):
    """A request for a job: its parameters, its files and the destinations of its result."""

    staging_directory: Path | None = None
    """Becomes the job's scan directory. Without it, files already in that directory are kept."""
    linked_files: Sequence[Path] = ()
    """Files of an earlier job to add to the scan directory."""
    destinations: Sequence[str] = ()
    """AE titles."""
    series_summary: SeriesSummary | None = None
    is_provisional: bool = False
    """Whether the job supersedes `supersedes` only once it has a contour."""


@dataclass(frozen=True)
class JobSubmitter:
    """Stores jobs, and notifies the workers through `enqueue_job`, which must not block."""

    store: Store
    enqueue_job: Callable[[str], None]

    def submit_job(self, spec: JobSpec, principal: Principal) -> None:
        """Sync the job's files to disk, commit the job with `principal` as sender, and enqueue it.

        The same transaction deletes any incoming series with the job's ID. After an exception the
        files remain, since a commit that raises may still have succeeded.
        """
        scan_directory = self.store.get_scan_directory(spec.id)
        if spec.staging_directory:
            sync_directory(spec.staging_directory.rename(scan_directory).parent)
        create_directory(scan_directory)
        for path in spec.linked_files:
            link_or_copy_file(path, scan_directory / path.name)
        sync_directory(scan_directory)
        with self.store.engine.begin() as connection:
            incoming_series.delete_incoming_series(connection, spec.id)
            transitions.insert_queued_job(
                connection,
                spec,
                sender=principal.actor,
                destinations=spec.destinations,
                series_summary=spec.series_summary,
                is_provisional=spec.is_provisional,
            )
        self.enqueue_job(spec.id)
