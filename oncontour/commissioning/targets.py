"""The service that is commissioned: a temporary one, or a route of the running one."""

import json
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from pydicom import uid
from pydicom.dataset import Dataset
from pynetdicom import AE, evt
from pynetdicom.events import Event

from oncontour.temporary_service import run_temporary_service
from oncontour_core.errors import OncontourError
from oncontour_core.jobs.records import UNFINISHED_STATUSES, DeliveryStatus, Job
from oncontour_service.api_keys import read_api_keys
from oncontour_service.node.pynetdicom_patches import patch_dimse_response_race
from oncontour_service.settings import Route, ServiceSettings
from oncontour_service.tls import create_client_context, describe_tls_error, record_tls_errors

COMMISSIONING_AE_TITLE = "COMMISSION"

_LOOPBACK = "127.0.0.1"
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": _LOOPBACK, "::": "::1"}
_RESULT_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Target:
    """A client of the DICOM node and the HTTP API of the service under test."""

    http: httpx.Client
    address: tuple[str, int]
    called_ae_title: str
    destinations: list[str]
    calling_ae_title: str = COMMISSIONING_AE_TITLE
    tls: ssl.SSLContext | None = None
    received_rtstructs: dict[str, bytes] = field(default_factory=dict)
    """The files that the temporary destination received, by Study Instance UID."""

    def send_slices(self, slices: list[Dataset]) -> None:
        """Send `slices` by C-STORE in one association. Raises `OncontourError` on any failure."""
        entity = AE(self.calling_ae_title)
        entity.add_requested_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian)
        tls = (self.tls, self.address[0]) if self.tls else None
        tls_errors: list[ssl.SSLError] = []
        if self.tls:
            record_tls_errors(self.tls, tls_errors)
        association = entity.associate(*self.address, ae_title=self.called_ae_title, tls_args=tls)
        if not association.is_established:
            if tls_errors:
                cause = describe_tls_error(tls_errors[0])
                raise OncontourError(
                    f"TLS to the DICOM node failed (see --ca, --host). {cause}", code="tls_failed"
                )
            raise OncontourError(
                f"The DICOM node accepted no association from {self.calling_ae_title}. It must be "
                "running, and dicom.senders must list this machine with that title, or with "
                "--calling-ae-title.",
                code="association_failed",
            )
        patch_dimse_response_race(association)
        try:
            for dataset in slices:
                if association.send_c_store(dataset).get("Status") != 0:
                    raise OncontourError(
                        "The DICOM node rejected an image. See its log.", code="failure_status"
                    )
        finally:
            association.release()

    def wait_for_result(self, slices: list[Dataset]) -> tuple[Job, bytes]:
        """Return the job for `slices` and its RTSTRUCT, once each delivery has been attempted.

        The RTSTRUCT is the delivered one if the destination is temporary, and else the API's.
        """
        deadline = time.monotonic() + _RESULT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            page = self.get_response(
                "/jobs", series_instance_uid=slices[0].SeriesInstanceUID
            ).json()
            for job in map(Job.model_validate, page["jobs"][:1]):
                if job.status not in UNFINISHED_STATUSES and all(
                    delivery.error or delivery.status != DeliveryStatus.PENDING
                    for delivery in job.deliveries
                ):
                    delivered = self.received_rtstructs.get(slices[0].StudyInstanceUID)
                    return job, delivered or self.get_response(f"/jobs/{job.id}/rtstruct").content
            time.sleep(0.1)
        raise OncontourError(
            f"A phantom had no result within {_RESULT_TIMEOUT_SECONDS} s. See the worklist.",
            code="result_timeout",
        )

    def get_response(self, path: str, **query: str) -> httpx.Response:
        """GET `path`. Raises `OncontourError` on a connection error or an error status."""
        try:
            return self.http.get(path, params=query).raise_for_status()
        except httpx.HTTPError as error:
            raise OncontourError(
                f"The service at {self.http.base_url} fails: {error}", code="request_failed"
            ) from error


@contextmanager
def open_temporary_target(
    settings: ServiceSettings, model: str, directory: Path
) -> Iterator[Target]:
    """Run a service in `directory` with `model`, the site's runtime and a temporary destination."""
    received_rtstructs: dict[str, bytes] = {}
    with _run_rtstruct_scp(received_rtstructs.__setitem__) as port:
        destinations = [{"ae_title": COMMISSIONING_AE_TITLE, "host": _LOOPBACK, "port": port}]
        variables = {
            "MODELS_DIR": str(settings.catalogue.models_directory),
            "DEFAULT_MODEL": model,
            "RUNTIME": settings.runtime.model_dump_json(by_alias=True),
            "DICOM__QUIET_SECONDS": "0.2",
            "ROUTES": json.dumps(
                [
                    {
                        "called_ae_title": COMMISSIONING_AE_TITLE,
                        "model": model,
                        "send_to": destinations,
                    }
                ]
            ),
        }
        with run_temporary_service(directory, settings=variables) as client:
            yield Target(
                client.http,
                (_LOOPBACK, client.dicom_port),
                COMMISSIONING_AE_TITLE,
                [COMMISSIONING_AE_TITLE],
                received_rtstructs=received_rtstructs,
            )


@contextmanager
def open_running_target(
    settings: ServiceSettings,
    route: Route,
    calling_ae_title: str,
    host: str | None,
    ca: Path | None,
) -> Iterator[Target]:
    """Connect to `route` of the site's running service.

    `host` replaces the configured hosts, and `ca` verifies the service's TLS certificates.
    """
    http, dicom = settings.http, settings.dicom
    api_key = next(iter(read_api_keys(settings).values()))
    url = httpx.URL(
        scheme="https" if http.tls else "http",
        host=host or _LOOPBACK_OF_WILDCARD.get(http.host, http.host),
        port=http.port,
    )
    with httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {api_key}"},
        verify=create_client_context(ca, http.tls),
        timeout=60,
        trust_env=False,
    ) as client:
        address = (host or _LOOPBACK_OF_WILDCARD.get(dicom.host, dicom.host), dicom.port)
        tls = create_client_context(ca, dicom.tls) if dicom.tls else None
        yield Target(
            client, address, route.called_ae_title, route.destinations, calling_ae_title, tls
        )


@contextmanager
def _run_rtstruct_scp(on_rtstruct: Callable[[str, bytes], None]) -> Iterator[int]:
    def on_store(event: Event) -> int:
        on_rtstruct(event.dataset.StudyInstanceUID, event.encoded_dataset())
        return 0

    entity = AE(COMMISSIONING_AE_TITLE)
    entity.add_supported_context(uid.RTStructureSetStorage)
    handlers: list[evt.EventHandlerType] = [(evt.EVT_C_STORE, on_store)]
    server = entity.start_server((_LOOPBACK, 0), block=False, evt_handlers=handlers)
    try:
        yield server.server_address[1] if server else 0
    finally:
        entity.shutdown()
