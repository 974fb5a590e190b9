"""The viewer's decoded scans, and the bound on a structure set."""

import os
import zlib

import numpy as np
import pytest
from pydicom import uid

from oncontour_core.errors import InputTooLargeError
from oncontour_core.imaging.geometry import Image
from oncontour_core.imaging.phantom.writing import ct_slices, encode_file
from oncontour_core.jobs import queries, retention
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store
from oncontour_service.feedback.matching import MAX_RTSTRUCT_BYTES, parse_structure_set
from oncontour_service.review import volume_cache
from oncontour_service.review.mpr import sample_slice
from tests.support import scans
from tests.support.errors import raises_code
from tests.support.jobs import finish_job, submit_job
from tests.support.structure_sets import make_approved_rtstruct


@pytest.mark.parametrize("slope", [0.001, 500])
def test_mr_of_any_scale_fills_the_window_and_its_decoded_copy_expires(
    tmp_path, monkeypatch, slope
):
    monkeypatch.setattr(volume_cache, "CHUNK_VOXEL_COUNT", 1001)
    noise = scans.make_noise_image()
    slices = ct_slices(Image(noise.voxels, noise.grid))
    tags = {"Modality": "MR", "SOPClassUID": uid.MRImageStorage, "RescaleIntercept": 0}
    store = Store.open(StoreSettings(data_dir=tmp_path, min_free_gib=0))
    scans.set_attributes(slices, RescaleSlope=slope, **tags)
    scans.write_directory(slices, store.get_scan_directory("a"))
    finish_job(store, submit_job(store, id="a"))
    job = queries.find_row(store, "a")
    geometry = volume_cache.get_view_geometry(store, job)
    assert volume_cache.read_slice(store, job, geometry, "axial", 3) is None
    volume_cache.decode_volume(store, job)
    scaled = (noise.voxels + 1024) / 2524 * 1000
    for plane, view in geometry.views.items():
        actual = np.frombuffer(volume_cache.read_slice(store, job, geometry, plane, 3), "<i2")
        expected = sample_slice(scaled, noise.grid, view, 3, fill_value=-(2**15))
        np.testing.assert_allclose(actual, expected.ravel(), atol=15)
    os.utime(store.view_cache_directory / "a", (0, 0))
    retention.erase_expired_data(store)
    assert (list(store.view_cache_directory.iterdir()), store.get_scan_directory("a").exists()) == (
        [],
        True,
    )
    store.engine.dispose()


def test_a_structure_set_that_inflates_past_the_limit_is_refused():
    dataset = make_approved_rtstruct(scans.make_thorax_slices())
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    content = encode_file(dataset)
    assert "GTV-1" in parse_structure_set(content).summary.names
    start = 144 + int.from_bytes(content[140:144], "little")
    body = zlib.decompress(content[start:], -15) + b"\xfc\xff\xfc\xffOB\0\0"
    body += MAX_RTSTRUCT_BYTES.to_bytes(4, "little") + bytes(MAX_RTSTRUCT_BYTES)
    with raises_code("structure_set_too_large", InputTooLargeError):
        parse_structure_set(content[:start] + zlib.compress(body, 1, -15))
