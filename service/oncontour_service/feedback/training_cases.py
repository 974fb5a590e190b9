"""Approved cases as plain DICOM, which `oncontour train` reads."""

from oncontour_core.files import write_atomically
from oncontour_core.jobs import queries, scans
from oncontour_core.jobs.data_directory import create_directory, erase_path
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.store import Store

_RTSTRUCT_FILE = "approved.dcm"


def save_training_case(store: Store, job: JobRow, rtstruct: bytes) -> None:
    """Save the job's images with `rtstruct`, in one directory for each series.

    If the images are erased, only an existing case's structure set is replaced.
    """
    case_directory = store.get_training_case_directory(job.id)
    earlier_directories = [
        store.get_training_case_directory(row.id)
        for row in queries.list_patient_jobs(store, job.patient_id or "")
        if row.series_instance_uid == job.series_instance_uid and row.id != job.id
    ]
    if job.has_images:
        if not (
            case_directory / _RTSTRUCT_FILE
        ).exists():  # it is written last, so a crash leaves no case
            _copy_images(store, job)
        for directory in earlier_directories:
            erase_path(directory)
    for directory in (case_directory, *earlier_directories):
        if directory.exists():
            write_atomically(directory / _RTSTRUCT_FILE, rtstruct)


def _copy_images(store: Store, job: JobRow) -> None:
    """Copy only the contoured series: an upload may hold other series and structure sets."""
    case_directory = create_directory(store.get_training_case_directory(job.id))
    with scans.open_series(store, job) as series:
        for index, file in enumerate(dict.fromkeys(frame.file for frame in series.frames)):
            content = file.source.read()
            store.check_free_space(len(content))
            write_atomically(case_directory / f"image-{index:05}.dcm", content)
