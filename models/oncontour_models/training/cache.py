"""A cache of preprocessed cases, keyed by their source files and preprocessing settings."""

import hashlib
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_core.version import VERSION
from oncontour_models.bundles.manifest import Task
from oncontour_models.datasets.entries import CaseEntry, CaseInventory
from oncontour_models.training.case_writing import write_case
from oncontour_models.training.cases import TrainingCase
from oncontour_models.training.lung.case_analysis import write_phantom_case
from oncontour_models.training.sites import get_training_site

_CACHE_FORMAT = 2  # part of the key; increment it when the files of a case change
_MIN_CASES_FOR_POOL = 24
_MAX_PROCESS_COUNT = 12


@dataclass(frozen=True)
class _CaseRequest:
    source: CaseEntry | int
    """Or the seed of a phantom."""
    task: Task
    directory: Path


def preprocess_cases(
    inventory: CaseInventory,
    task: Task,
    cache_directory: Path,
    *,
    phantom_count: int,
    on_case: Callable[[int, int], None],
) -> list[TrainingCase]:
    """Return the inventory's cases and `phantom_count` phantoms, writing those not yet cached.

    `on_case` gets the done and the total count of cases to write. A case whose pixels cannot be
    read moves to `inventory.excluded`.
    """
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    sources: list[CaseEntry | int] = [*inventory.entries, *range(phantom_count)]
    requests = [
        _CaseRequest(source, task, cache_directory / _compute_cache_key(source, task))
        for source in sources
    ]
    missing = [request for request in requests if not request.directory.exists()]
    for done_count, (request, error_message) in enumerate(
        zip(missing, _write_cases(missing), strict=True), 1
    ):
        if error_message and isinstance(request.source, CaseEntry):
            inventory.entries.remove(request.source)
            inventory.excluded.append((request.source.name, error_message))
        on_case(done_count, len(missing))
    return [
        TrainingCase.from_directory(request.directory, *_get_name_and_patient(request.source))
        for request in requests
        if request.directory.exists()
    ]


def _get_name_and_patient(source: CaseEntry | int) -> tuple[str, str]:
    return (
        (source.name, source.patient)
        if isinstance(source, CaseEntry)
        else (f"plastic-{source}", "")
    )


def _compute_cache_key(source: CaseEntry | int, task: Task) -> str:
    files = source.files if isinstance(source, CaseEntry) else ()
    file_stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
    settings = (
        task.modality,
        task.site,
        task.spacing_zyx_mm,
        task.is_planar,
        task.padding_values,
        [spec.z_score for spec in task.inputs],
    )
    return hashlib.sha256(
        repr((VERSION, _CACHE_FORMAT, source, file_stats, settings)).encode()
    ).hexdigest()[:32]


def _write_cases(requests: list[_CaseRequest]) -> Iterator[str | None]:
    if len(requests) < _MIN_CASES_FOR_POOL:
        yield from map(_write_request, requests)
        return
    count = min(os.cpu_count() or 1, _MAX_PROCESS_COUNT)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(_write_request, requests)


def _write_request(request: _CaseRequest) -> str | None:
    staging_directory = Path(tempfile.mkdtemp(prefix=".", dir=request.directory.parent))
    try:
        if isinstance(request.source, CaseEntry):
            site = get_training_site(request.task)
            write_case(request.source.load_case(), request.task, site, staging_directory)
        else:
            write_phantom_case(request.source, request.task, staging_directory)
        with suppress(OSError):  # another run that shares the cache was first
            staging_directory.rename(request.directory)
    except UnusableInput as error:
        return str(error)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    return None
