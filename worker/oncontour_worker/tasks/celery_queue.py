"""The distributed queue: Celery on Redis. A message holds only a job ID."""

from collections.abc import Callable

from celery import signals

from oncontour_core.logs import get_logger
from oncontour_worker.tasks.broker import create_celery_app
from oncontour_worker.tasks.worker import Worker

_log = get_logger(__name__)

_TASK_NAME = "oncontour.run_job"


def create_celery_sender(broker_url: str) -> Callable[[str], None]:
    """Return a function that publishes a job ID. If it raises, the job is requeued later."""
    app = create_celery_app(broker_url)

    def send_job_id(job_id: str) -> None:
        app.send_task(_TASK_NAME, args=[job_id], retry=False)

    return send_job_id


def run_celery_worker(broker_url: str, worker: Worker) -> None:
    """Run jobs until SIGTERM, after which the current job finishes."""
    app = create_celery_app(broker_url)

    @app.task(name=_TASK_NAME)
    def run_job(job_id: str) -> None:
        worker.run_job(job_id)

    signals.setup_logging.connect(_disable_celery_logging)
    signals.worker_shutting_down.connect(worker.cancel_retries)
    with worker.start_supervision():
        _log.info("worker_ready")
        # Solo, because a prefork task may not start the inference process.
        consumer = app.Worker(
            pool="solo",
            concurrency=1,
            quiet=True,
            redirect_stdouts=False,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        consumer.start()
    if consumer.exitcode:  # `start` returns quietly, whatever stopped it
        raise SystemExit(consumer.exitcode)


def _disable_celery_logging(**_: object) -> None:
    """Celery leaves logging alone if anything listens to this signal."""
