"""A whole installation as real processes, with a disk of its own, and a destination."""

from contextlib import ExitStack

import httpx

from tests.support.backends import Postgres, create_database
from tests.support.environment import (
    find_free_port,
    find_program,
    is_isolated,
    run_in_background,
    run_program,
    wait_for_port,
    wait_until,
)
from tests.support.patients import MODEL, install_model
from tests.support.service import Service, make_route

LEASE_SECONDS = 2
DISK_BYTES = 48 * 2**20


class Site(ExitStack):
    def __init__(self, directory, *, distributed):
        super().__init__()
        self.directory, self.distributed = directory, distributed
        self.disk, self.received = directory / "data", directory / "received"
        self._destination_port = find_free_port()
        self.senders = []

    def start(self):
        assert is_isolated(), "the disk must be mounted where nothing else sees it"
        for path in (self.disk, self.received):
            path.mkdir(parents=True)
        run_program("mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "none", self.disk)
        self.callback(run_program, "umount", "--lazy", self.disk)
        install_model(self.directory / "models")
        database_url = None
        if self.distributed:
            self.postgres = self.enter_context(Postgres())
            database_url = create_database(self.postgres.port, "faults")
        self.start_destination()
        self.service = self.enter_context(
            Service(
                self.directory,
                database_url,
                models_dir=self.directory / "models",
                default_model=MODEL,
                routes=[make_route(port=self._destination_port, model=MODEL)],
                min_free_gib=0.001,
                # A job may meet two faults, and a lease this short may lapse on a busy machine.
                worker={"lease_seconds": LEASE_SECONDS, "timeout_seconds": 3, "max_attempts": 6},
                dicom={"resend_seconds": 3, "max_retry_seconds": 1},
            )
        )
        self.workers = []
        if self.distributed:
            self.workers = [self.service.worker, self.service.spawn_process("worker")]
            wait_until(lambda: self.get("/readyz").get("workers") == len(self.workers))

    def start_destination(self):
        """Start DCMTK's storescp, which keeps each object unchanged in a file of its own."""
        options = ["--aetitle", "TPS", "--bit-preserving", "--unique-filenames"]
        command = [find_program("storescp"), *options, "-od", self.received, self._destination_port]
        self.destination = self.enter_context(
            run_in_background(command, self.directory / "destination.log")
        )
        wait_for_port(self._destination_port)

    def get(self, path, **params):
        return self.get_with_retry(path, **params).json()

    def get_with_retry(self, path, **params):
        """GET `path`, retrying after a 503 or a connection that died with the gateway."""

        def try_get():
            try:
                response = self.service.http.get(path, params=params)
            except httpx.TransportError:
                return None
            return response.status_code != 503 and response

        return wait_until(try_get, interval_seconds=0.2)

    def list_jobs(self, **filters):
        page = self.get("/jobs", limit=500, **filters)
        older = self.list_jobs(**filters | {"before": page["next"]}) if page["next"] else []
        return page["jobs"] + older

    def is_idle(self):
        """Check the stages in the order that a scan passes them, so that none is missed."""
        return (
            "oncontour_series_arriving 0.0" in self.get_with_retry("/metrics").text
            and not any(self.list_jobs(status=status) for status in ("queued", "running"))
            and not self.list_jobs(delivery="pending")
        )
