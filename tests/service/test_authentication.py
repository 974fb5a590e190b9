"""A service with no `http.api_keys`: the generated key, anonymous callers and sessions."""

import asyncio
import re
import stat

import httpx
import pytest

from oncontour_core.errors import ConfigurationError
from oncontour_core.jobs.store import Store
from oncontour_service import api_keys
from oncontour_service.application.service import Service as Application
from oncontour_service.gateway.app import create_app
from oncontour_service.gateway.routers import sessions
from oncontour_service.gateway.tokens import TokenStore
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.settings import ServiceSettings
from tests.support import scans
from tests.support.environment import wait_until
from tests.support.errors import raises_code
from tests.support.service import Service

RESULT_SUFFIXES = ("", "/rtstruct", "/nifti", "/seg")


def make_headers(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("authentication"), http={"api_keys": {}}) as running:
        running.http.headers.update(make_headers(api_keys.read_key_file(running.data_directory)))
        yield running


@pytest.fixture(scope="module")
def anonymous(service):
    with httpx.Client(base_url=service.url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def anonymous_job(anonymous):
    content = scans.encode_zip(scans.make_thorax_slices())
    return anonymous.post("/segment", content=content).raise_for_status().json()


def test_key_file_is_private_and_survives_a_restart(tmp_path):
    api_keys.ensure_key_file(tmp_path)
    path, key = api_keys.get_key_path(tmp_path), api_keys.read_key_file(tmp_path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    api_keys.ensure_key_file(tmp_path)
    assert (stat.S_IMODE(path.stat().st_mode), api_keys.read_key_file(tmp_path)) == (0o600, key)
    path.unlink()
    api_keys.ensure_key_file(tmp_path)
    assert api_keys.read_key_file(tmp_path) != key


@pytest.mark.parametrize(
    ("content", "expected_code"),
    [
        (b"", "key_too_short"),
        (b"\n", "key_too_short"),
        (b"short", "key_too_short"),
        (b"\xff" * 21, "key_file_unreadable"),
    ],
)
def test_unusable_key_file_is_an_error(tmp_path, content, expected_code):
    api_keys.get_key_path(tmp_path).write_bytes(content)
    with raises_code(expected_code, ConfigurationError, match="api-key"):
        api_keys.read_key_file(tmp_path)


def test_anonymous_caller_fetches_its_own_result_and_nothing_else(
    service, anonymous, anonymous_job
):
    assert anonymous_job["sender"] == "anonymous@127.0.0.1"
    allowed = {("post", "/segment"), ("get", "/healthz"), ("get", "/readyz")}
    allowed |= {("get", "/jobs/{id}" + suffix) for suffix in RESULT_SUFFIXES}
    for path, operations in anonymous.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            response = anonymous.request(method, path.replace("{id}", anonymous_job["id"]))
            is_allowed = (method, path) in allowed
            assert (response.status_code != 401) == is_allowed, (method, path)
            assert (operation["security"] != [{"key": []}]) == is_allowed
            assert response.is_success or not is_allowed or path == "/segment"
    assert anonymous.post("/session").status_code == 401
    assert service.get_job(anonymous_job["id"])["has_images"]


def test_anonymous_caller_cannot_fetch_other_callers_jobs(service, anonymous):
    slices = scans.make_thorax_slices()[:6]
    service.send_c_store(slices, calling_ae_title="anonymous")
    for job_id in (service.submit_scan({"a": b"x"}), service.wait_for_series_job(slices)["id"]):
        for suffix in RESULT_SUFFIXES:
            assert anonymous.get(f"/jobs/{job_id}{suffix}").status_code == 401


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"X-Forwarded-For": "10.1.2.3"}, 401),
        ({"Forwarded": "for=10.1.2.3"}, 401),
        ({"Via": "1.1 proxy"}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 401),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "rebound.example", "X-Requested-With": "oncontour"}, 403),
    ],
)
def test_proxied_or_foreign_request_is_not_anonymous(
    anonymous, anonymous_job, headers, expected_status
):
    assert anonymous.post("/segment", content=b"x", headers=headers).status_code == expected_status
    response = anonymous.get(f"/jobs/{anonymous_job['id']}", headers=headers)
    assert response.status_code == expected_status


def test_key_is_accepted_through_a_proxy_that_keeps_the_host(service):
    headers = {"Host": "proxy.example", "Origin": "https://proxy.example", "Via": "1.1 proxy"}
    assert service.http.get("/jobs", headers=headers).status_code == 200


def test_sign_in_link_works_once_and_no_output_holds_the_key(service, anonymous):
    pattern = rf"(?m)^ +{re.escape(service.url)}/#token=(\S+)$"
    link_token = wait_until(lambda: re.search(pattern, service.log.read_text()))[1]
    assert anonymous.get("/jobs", headers=make_headers(link_token)).status_code == 401
    session_token = anonymous.post("/session", headers=make_headers(link_token)).json()["token"]
    assert anonymous.get("/jobs", headers=make_headers(session_token)).status_code == 200
    assert anonymous.post("/session", headers=make_headers(link_token)).status_code == 401
    output = service.log.read_text()
    assert output.count(link_token) == 1
    assert session_token not in output
    assert api_keys.read_key_file(service.data_directory) not in output


def test_sign_out_and_exchange_revoke_the_token_and_raise_no_alert(service, anonymous):
    rejection_count = service.log.read_text().count("request_rejected")
    first = make_headers(service.http.post("/session").json()["token"])
    second = make_headers(anonymous.post("/session", headers=first).json()["token"])
    assert anonymous.post("/session/unload", headers=first).status_code == 401
    assert anonymous.get("/jobs", headers=second).status_code == 200
    assert anonymous.delete("/session", headers=second).status_code == 204
    assert anonymous.get("/jobs", headers=second).status_code == 401
    assert anonymous.put("/session", headers=second).status_code == 401
    assert service.log.read_text().count("request_rejected") == rejection_count
    assert anonymous.post("/session", headers=make_headers("wrong")).status_code == 401
    assert service.log.read_text().count("request_rejected") == rejection_count + 1


@pytest.mark.parametrize(("idle_seconds", "is_unloaded"), [(0.2, False), (900, True)])
def test_polled_session_expires(tmp_path, monkeypatch, idle_seconds, is_unloaded):
    monkeypatch.setattr(sessions, "RELOAD_TIMEOUT_SECONDS", 0.2)
    settings = ServiceSettings(data_dir=tmp_path, http={"session_idle_seconds": idle_seconds})

    async def poll_until_rejected(app):
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            headers = make_headers(api_keys.read_key_file(tmp_path))
            headers = make_headers((await client.post("/session", headers=headers)).json()["token"])
            if is_unloaded:
                (await client.get("/jobs", headers=headers)).raise_for_status()
                (await client.post("/session/unload", headers=headers)).raise_for_status()
            async with asyncio.timeout(60):
                while (response := await client.get("/jobs", headers=headers)).is_success:
                    continue
            return response.status_code

    with Store.open(settings) as store:
        assembler = SeriesAssembler(store, settings, lambda _job_id: None)
        app = create_app(Application(settings, store, assembler))
        assert asyncio.run(poll_until_rejected(app)) == 401


def test_lookup_does_not_extend_a_token_and_renewal_does_not_revive_it():
    now = 0
    store = TokenStore("test-", clock=lambda: now)
    polled, renewed = (store.issue_token(name, lifetime_seconds=10) for name in ("a", "b"))
    now = 9
    assert store.find_name(polled) == "a"
    store.set_expiry(renewed, lifetime_seconds=10)
    now = 10
    store.set_expiry(polled, lifetime_seconds=10)
    assert (store.find_name(polled), store.find_name(renewed)) == (None, "b")
