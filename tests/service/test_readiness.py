import shutil

import pytest

from oncontour_core.jobs import workers
from oncontour_core.jobs.store import Store
from oncontour_service.readiness import find_outages
from oncontour_service.settings import ServiceSettings
from tests.support.backends import run_redis
from tests.support.environment import find_free_port


@pytest.fixture
def store(tmp_path):
    with Store.open(ServiceSettings(data_dir=tmp_path / "data", min_free_gib=0)) as opened:
        workers.record_heartbeat(opened, "worker", "cpu", ttl_seconds=600)
        yield opened


def list_outage_codes(store, settings=None):
    return [outage.code for outage in find_outages(store, settings or store.settings)]


def test_a_healthy_service_has_no_outage_and_keeps_no_probe_file(store):
    paths = set(store.settings.data_dir.rglob("*"))
    assert list_outage_codes(store) == []
    assert set(store.settings.data_dir.rglob("*")) == paths


@pytest.mark.parametrize("name", ["scans", "results", "uploading", ""])
def test_a_directory_that_takes_no_writes_is_an_outage(store, name):
    shutil.rmtree(store.settings.data_dir / name)
    assert list_outage_codes(store) == ["data_directory_unwritable"]


@pytest.mark.needs("redis-server")
def test_a_dead_broker_is_an_outage_until_it_is_back(store, tmp_path):
    port = find_free_port()
    settings = ServiceSettings(
        broker_url=f"redis://127.0.0.1:{port}/0", database_url="postgresql://127.0.0.1/unused"
    )
    for _ in range(2):
        assert list_outage_codes(store, settings) == ["broker_unavailable"]
        with run_redis(tmp_path, port):
            assert list_outage_codes(store, settings) == []
