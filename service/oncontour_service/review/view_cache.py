"""A job's `Views` as a JSON file, built once for all viewers and again after a new approval."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from oncontour_core.imaging.structures.reading import RoiContours, read_contours
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.store import Store
from oncontour_service.review import volume_cache
from oncontour_service.review.overlays import OverlayKind, write_views


def open_cached_views(store: Store, job: JobRow) -> BinaryIO | None:
    """Open the file that matches the job's current structure sets, or return None."""
    try:
        return _get_cache_path(store, job).open("rb")
    except FileNotFoundError:
        return None


def build_views(store: Store, job: JobRow, geometry: volume_cache.ViewGeometry) -> BinaryIO:
    """Return the open file, after writing it unless it is cached. Call it from one thread only."""
    if cached := open_cached_views(store, job):
        return cached
    path = _get_cache_path(store, job)
    for stale_path in path.parent.glob("views-*.json"):
        stale_path.unlink(missing_ok=True)
    with volume_cache.create_cache_file(store, job, path) as file:
        write_views(file, _read_regions(store, job), geometry.grid, geometry.views)
    return path.open("rb")


def _list_structure_sets(store: Store, job: JobRow) -> dict[OverlayKind, Path]:
    paths: dict[OverlayKind, Path] = {
        "result": store.get_rtstruct_path(job.id, job.attempt),
        "approved": store.get_approved_rtstruct_path(job.id),
    }
    return {kind: path for kind, path in paths.items() if path.exists()}


def _get_cache_path(store: Store, job: JobRow) -> Path:
    """An approval replaces its file atomically, which changes the inode and the timestamp."""
    statuses = [path.stat() for path in _list_structure_sets(store, job).values()]
    version = repr([(status.st_ino, status.st_mtime_ns, status.st_size) for status in statuses])
    return (
        store.view_cache_directory
        / job.id
        / f"views-{hashlib.sha256(version.encode()).hexdigest()[:16]}.json"
    )


def _read_regions(store: Store, job: JobRow) -> Iterator[tuple[OverlayKind, RoiContours]]:
    for kind, path in _list_structure_sets(store, job).items():
        for region in read_contours(path.read_bytes()):
            yield kind, region
