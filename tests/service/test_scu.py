import pytest

from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_service.node import scu
from oncontour_service.settings import Destination, DicomSettings
from tests.support import scans


@pytest.mark.parametrize("truncated_bytes", [0, 1, 18, 300, -200, -100])
def test_truncated_result_is_not_sent(tmp_path, tps, truncated_bytes):
    slices = scans.ct_slices(scans.make_noise_image(slice_count=4))
    content = encode_rtstruct(
        scans.read_series_from_files(slices), [Roi("GTVp^AI", None, "")], scans.MODEL
    )
    (path := tmp_path / "result.dcm").write_bytes(content[: -truncated_bytes or None])
    destination = Destination(ae_title="TPS", host="127.0.0.1", port=tps.port)
    outcome = scu.send_c_store(path, "ONCONTOUR", destination, DicomSettings())
    expected = ("result_damaged", 0) if truncated_bytes else (None, 1)
    assert (outcome.code, len(tps.list_received(slices))) == expected
