"""The real service in subprocesses, and a planning system that receives its results."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
from pydicom import uid
from pynetdicom import AE, evt

from oncontour_service.node.pynetdicom_patches import patch_dimse_response_race
from tests.support import scans
from tests.support.backends import run_redis
from tests.support.environment import (
    ONCONTOUR_COMMAND,
    find_free_port,
    run_in_background,
    wait_until,
)

API_KEY = "the-key-of-the-test-service"
AUTHORIZATION = {"Authorization": f"Bearer {API_KEY}"}
FINISHED_STATUSES = ("contoured", "nothing_found", "refused", "failed")


def format_toml(value):
    """Return `value` as an inline TOML value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_toml, value))}]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def make_route(title="ONCONTOUR", *, port=None, **fields):
    """Return a route's settings. With `port`, it delivers to the AE title TPS on loopback."""
    send_to = [{"ae_title": "TPS", "host": "127.0.0.1", "port": port}] if port else []
    return {"called_ae_title": title, "model": "lung-ct", "send_to": send_to, **fields}


class Service(ExitStack):
    """`oncontour serve`. With `database_url`, it also starts Redis and a separate worker."""

    def __init__(
        self, directory, database_url=None, *, client=None, wrapper_command=(), **settings
    ):
        """`wrapper_command` is a command that runs the service's own, and keeps its process id.

        Unless `http` sets `api_keys`, the key is `API_KEY`, and its name is "local".
        """
        super().__init__()
        self.command = [*wrapper_command, *ONCONTOUR_COMMAND]
        self.directory, self.data_directory, self.log = (
            directory,
            directory / "data",
            directory / "log",
        )
        self.dicom_port, self.http_port, self.redis_port = (
            find_free_port(),
            find_free_port(),
            find_free_port(),
        )
        self.settings = {"data_dir": self.data_directory, "min_free_gib": 0.01, **settings}
        self.settings["http"] = {
            "port": self.http_port,
            "api_keys": {"local": API_KEY},
            **settings.get("http", {}),
        }
        self.settings["dicom"] = {
            "port": self.dicom_port,
            "quiet_seconds": 0.3,
            **settings.get("dicom", {}),
        }
        if database_url:
            broker_url = f"redis://127.0.0.1:{self.redis_port}/0"
            self.settings |= {"database_url": database_url, "broker_url": broker_url}
        self.distributed = bool(database_url)
        self.url = f"http{'s' * ('tls' in self.settings['http'])}://127.0.0.1:{self.http_port}"
        options = {"headers": AUTHORIZATION, **(client or {})}
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, **options)

    def __enter__(self):
        try:
            if self.distributed:
                self.start_redis()
                self.worker = self.spawn_process("worker")
            self.start_gateway()
            self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception_info):
        self.http.close()  # first, or the gateway would wait for our idle connections
        return super().__exit__(*exception_info)

    def spawn_process(self, command):
        config = self.directory / f"{command}.toml"
        config.write_text(
            "".join(f"{key} = {format_toml(value)}\n" for key, value in self.settings.items())
        )
        return self.enter_context(
            run_in_background([*self.command, command, "--config", config], self.log)
        )

    def start_redis(self):
        self.redis = self.enter_context(run_redis(self.directory, self.redis_port))

    def start_gateway(self):
        self.gateway = self.spawn_process("serve")
        if not self.distributed:
            self.worker = self.gateway
        self.wait_until_ready("/healthz")

    def wait_until_ready(self, path="/readyz"):
        def is_ready():
            assert self.gateway.poll() is None, self.log.read_text()
            try:
                return self.http.get(path).is_success
            except httpx.TransportError:
                return False

        wait_until(is_ready)

    def list_inference_processes(self):
        processes = []
        for child in psutil.Process(self.worker.pid).children():
            try:
                if "spawn_main" in " ".join(child.cmdline()):
                    processes.append(child)
            except psutil.NoSuchProcess:
                continue
        return processes

    def submit_scan(self, slices, **params):
        headers = {"Prefer": "respond-async"}
        response = self.http.post(
            "/segment", content=scans.encode_zip(slices), headers=headers, params=params
        )
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def get_job(self, job_id):
        return self.http.get(f"/jobs/{job_id}").raise_for_status().json()

    def wait_for_job(self, job_id):
        return wait_until(
            lambda: (job := self.get_job(job_id))["status"] in FINISHED_STATUSES and job
        )

    def list_series_jobs(self, slices):
        """Return the jobs of the slices' series, oldest first."""
        params = {"series_instance_uid": slices[0].SeriesInstanceUID}
        return self.http.get("/jobs", params=params).json()["jobs"][::-1]

    def wait_for_series_job(self, slices, number=1):
        """Wait until the series' job `number`, counted from 1, has finished, and return it."""
        wait_until(lambda: len(self.list_series_jobs(slices)) >= number)
        return self.wait_for_job(self.list_series_jobs(slices)[number - 1]["id"])

    def list_alert_codes(self):
        return [alert["code"] for alert in self.http.get("/attention").json()]

    def get_metric(self, name):
        """Return the value of the sample `oncontour_NAME`, labels included, or 0."""
        lines = self.http.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"oncontour_{name} ")
        )

    def associate(
        self,
        *,
        called_ae_title="ONCONTOUR",
        calling_ae_title="SCANNER",
        classes=(uid.CTImageStorage,),
        syntaxes=uid.ExplicitVRLittleEndian,
        **options,
    ):
        entity = AE(calling_ae_title)
        entity.add_requested_context("1.2.840.10008.1.1")
        for sop_class in classes:
            entity.add_requested_context(sop_class, syntaxes)
        return entity.associate("127.0.0.1", self.dicom_port, ae_title=called_ae_title, **options)

    def send_c_store(self, objects, *, abort=False, **options):
        """Send `objects` in one association, and return the set of statuses."""
        association = self.associate(
            classes={dataset.SOPClassUID for dataset in objects}, **options
        )
        patch_dimse_response_race(association)
        statuses = {association.send_c_store(dataset).get("Status") for dataset in objects}
        association.abort() if abort else association.release()
        return statuses

    def send_stow_rs(self, *objects, path="ONCONTOUR/studies", media_type="application/dicom"):
        """Send `objects`, each a file's bytes or an iterable of chunks, in one request."""

        def generate_body():
            for content in objects:
                yield b"--part\r\nContent-Type: application/dicom\r\n\r\n"
                yield from [content] if isinstance(content, bytes) else content
                yield b"\r\n"
            yield b"--part--"

        headers = {"Content-Type": f'multipart/related; type="{media_type}"; boundary=part'}
        return self.http.post(f"/dicomweb/{path}", content=generate_body(), headers=headers)

    def add_authorization(self, request):
        """Return the bytes of an HTTP request with the client's key after the request line."""
        header = f"\r\nAuthorization: {self.http.headers['Authorization']}\r\n"
        return request.replace(b"\r\n", header.encode(), 1)

    def send_raw_request(self, request):
        """Send the bytes of a request with the API key added, and return the status code."""
        with socket.create_connection(("127.0.0.1", self.http_port), timeout=60) as connection:
            connection.sendall(self.add_authorization(request))
            return int(connection.recv(100).split()[1])

    def limit_memory(self, more_bytes):
        """Limit the gateway's data segment to its current size plus `more_bytes`."""
        gateway = psutil.Process(self.gateway.pid)
        gateway.rlimit(psutil.RLIMIT_DATA, (gateway.memory_info().data + more_bytes,) * 2)


class PlanningSystem:
    """A storage SCP with the AE title TPS, which answers each C-STORE with `status`."""

    def __init__(self):
        self.port = find_free_port()
        self.status = 0
        self._received = []
        self._lock = threading.Lock()

    @contextmanager
    def run_scp(self, **options):
        entity = AE("TPS")
        entity.require_called_aet = True
        entity.add_supported_context(uid.RTStructureSetStorage)
        entity.add_supported_context("1.2.840.10008.1.1")
        handlers = [(evt.EVT_C_STORE, self._on_store)]
        entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers, **options)
        try:
            yield self
        finally:
            entity.shutdown()

    def _on_store(self, event):
        if not (status := self.status):
            with self._lock:
                self._received.append((event.dataset, event.encoded_dataset(include_meta=False)))
        return status

    def list_received(self, slices):
        """Return each structure set of the slices' study as (dataset, received bytes)."""
        with self._lock:
            return [
                pair
                for pair in self._received
                if pair[0].StudyInstanceUID == slices[0].StudyInstanceUID
            ]

    def wait_for_rtstructs(self, slices, count=1):
        return wait_until(lambda: len(received := self.list_received(slices)) >= count and received)


def generate_padded_chunks(start, size):
    """Yield `start`, then chunks of zeros up to `size` bytes in all."""
    yield start
    zeros = bytes(2**20)
    for offset in range(len(start), size, len(zeros)):
        yield zeros[: size - offset]


def get_roi_names(dataset):
    return [roi.ROIName for roi in dataset.StructureSetROISequence]
