"""A finished job's series, and its grid, which is kept after the images are erased."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from oncontour_core.files import replace_atomically
from oncontour_core.imaging.dicom.series import Series, read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.geometry import Grid
from oncontour_core.jobs.records import SUCCEEDED_STATUSES, JobRow
from oncontour_core.jobs.store import Store


@contextmanager
def open_series(store: Store, job: JobRow) -> Iterator[Series]:
    """Yield the job's planning series. Raises `UnusableInput` if it cannot be read."""
    limits = store.settings.limits
    with open_sources(store.get_scan_directory(job.id), limits) as sources:
        yield read_series(sources, series_selector=job.series_instance_uid, limits=limits)


def get_job_grid(store: Store, job: JobRow, series: Series | None = None) -> Grid | None:
    """Return the job's grid, which the first call saves, from `series` if given.

    Returns None if no grid is saved and the job has no result or no images.
    """
    path = store.get_grid_path(job.id)
    if path.exists():
        return load_grid(path)
    if job.status not in SUCCEEDED_STATUSES or not job.has_images:
        return None
    if series is None:
        with open_series(store, job) as opened:
            return get_job_grid(store, job, opened)
    with replace_atomically(path) as file:
        np.savez(file, **dataclasses.asdict(series.grid))
    return series.grid


def load_grid(path: Path) -> Grid:
    """Read a grid that `get_job_grid` saved."""
    with np.load(path) as arrays:
        return Grid(**{**arrays, "shape_yx": tuple(arrays["shape_yx"].tolist())})
