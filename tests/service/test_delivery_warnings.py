import pytest

from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_core.jobs import audit, deliveries
from oncontour_core.jobs.store import Store
from oncontour_service.node.delivery import run_delivery_threads
from oncontour_service.settings import ServiceSettings
from tests.support import scans
from tests.support.environment import wait_until
from tests.support.jobs import finish_job, get_job, submit_job
from tests.support.service import make_route


@pytest.mark.parametrize("status", [0, 0xB000, 0xB006, 0xB007, 0xB123, 0x0107])
def test_warning_status_is_recorded_and_counts_as_delivered(tmp_path, tps, monkeypatch, status):
    monkeypatch.setattr(tps, "status", status)
    settings = ServiceSettings(data_dir=tmp_path, routes=[make_route("R", port=tps.port)])
    series = scans.read_series_from_files(scans.ct_slices(scans.make_noise_image(slice_count=4)))
    with Store.open(settings) as store:
        job_id = finish_job(store, submit_job(store, ["TPS"]))
        content = encode_rtstruct(series, [Roi("GTVp^AI", None)], scans.MODEL)
        store.get_rtstruct_path(job_id, 1).write_bytes(content)
        with run_delivery_threads(store, settings):
            wait_until(lambda: get_job(store, job_id).deliveries[0].status == "delivered")
        (delivery,) = get_job(store, job_id).deliveries
        with store.engine.connect() as connection:
            (entry,) = audit.list_entries(connection, job_id=job_id, before=None, limit=1)
        groups = deliveries.list_warnings(store, since=0)
    assert delivery.error is None
    if status:
        assert f"{status:04X}" in delivery.warning
        assert f"{status:04X}" in entry.detail
        assert [(group.warning, group.result_count) for group in groups] == [(delivery.warning, 1)]
    else:
        assert (delivery.warning, entry.detail, groups) == (None, "TPS", [])
