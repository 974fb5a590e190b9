"""Jobs in a store, without a service."""

from oncontour_core.jobs import queries, transitions
from oncontour_core.jobs.data_directory import create_directory
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.store import generate_id
from oncontour_core.report import Report, Status
from oncontour_service.intake.submission import JobSpec, JobSubmitter

CONTOURED_REPORT = Report(status=Status.CONTOURED)
PRINCIPAL = Principal.from_ae_title("TEST", "127.0.0.1")


def submit_job(store, destinations=(), *, principal=PRINCIPAL, **fields):
    """Submit a job with one empty file, and return its ID. `fields` override its `JobSpec`."""
    defaults = {"id": generate_id(), "source": "c-store", "model_name": "lung-ct", "route": "R"}
    spec = JobSpec(destinations=destinations, **defaults | fields)
    (create_directory(store.get_scan_directory(spec.id)) / "slice").touch()
    JobSubmitter(store, lambda _job_id: None).submit_job(spec, principal)
    return spec.id


def finish_job(store, job_id):
    """Publish a contoured result for the job, and return `job_id`."""
    held = transitions.claim_job(store, job_id, lease_seconds=60)
    assert transitions.publish_result(store, held, CONTOURED_REPORT, b"file")
    return job_id


def get_job(store, job_id):
    """Return the job as the API shows it."""
    return queries.build_jobs(store, [queries.find_row(store, job_id)])[0]
