"""Slices of several passes or exports never become one volume."""

import numpy as np
import pytest
from pydicom import uid

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.phantom.writing import ct_slices
from tests.support import scans
from tests.support.errors import raises_code
from tests.support.scans import read_series_from_files, set_attributes


def make_passes(*depths_by_pass, thickness_mm=3, numbering="continued", labelled=True, **tags):
    """Return one series with a pass for each list of depths, in the order of acquisition."""
    slices = ct_slices(
        scans.make_noise_image(scans.make_slices_at_depths(np.concatenate(depths_by_pass)))
    )
    labels = [(label, n) for label, depths in enumerate(depths_by_pass) for n in range(len(depths))]
    ranks = np.argsort(np.argsort(np.concatenate(depths_by_pass)))
    for index, (dataset, (label, n)) in enumerate(zip(slices, labels, strict=True)):
        numbers = {"continued": index, "restarted": n, "by position": int(ranks[index])}
        dataset.InstanceNumber = numbers.get(numbering)
        dataset.AcquisitionNumber = label + 1 if labelled else None
    return set_attributes(slices, SliceThickness=thickness_mm, **tags)


DEPTHS = np.arange(12) * 3.0


@pytest.mark.parametrize("numbering", ["continued", "restarted", "by position", "none"])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    "others",
    [[DEPTHS + 1.3], [DEPTHS[::-1] + 0.4], [DEPTHS[4:9] + 1.3], [DEPTHS + 0.7, DEPTHS + 1.9]],
    ids=["offset", "reversed", "partial", "three passes"],
)
def test_offset_passes_are_refused(others, labelled, numbering):
    with raises_code("mixed_acquisitions", UnusableInput):
        read_series_from_files(make_passes(DEPTHS, *others, labelled=labelled, numbering=numbering))


@pytest.mark.parametrize(
    "options",
    [
        {"numbering": "by position"},
        {"labelled": False},
        {"labelled": False, "numbering": "restarted"},
        {"thickness_mm": 1.5},
    ],
)
def test_passes_half_a_step_apart_are_refused(options):
    with raises_code("mixed_acquisitions", UnusableInput):
        read_series_from_files(make_passes(DEPTHS, DEPTHS + 1.5, **options))


@pytest.mark.parametrize(
    ("keyword", "value", "code"),
    [
        ("AcquisitionNumber", 2, "mixed_acquisitions"),
        ("ConvolutionKernel", "B70f", "mixed_reconstructions"),
        ("SeriesNumber", 3, "mixed_reconstructions"),
    ],
)
def test_slices_replaced_by_another_export_are_refused(keyword, value, code):
    slices = make_passes(DEPTHS, ConvolutionKernel="B30f")
    set_attributes(slices[4:7], **{keyword: value})
    with raises_code(code, UnusableInput, match=keyword):
        read_series_from_files(slices)


@pytest.mark.parametrize(
    "slices",
    [
        make_passes(*DEPTHS.reshape(3, 4)),
        make_passes(*DEPTHS.reshape(3, 4), numbering="restarted", thickness_mm=6),
        make_passes(*DEPTHS.reshape(12, 1)),
        make_passes(DEPTHS[6:], DEPTHS[:6][::-1], thickness_mm=6),
        make_passes(DEPTHS[::2], DEPTHS[1::2], SOPClassUID=uid.MRImageStorage),
        make_passes(DEPTHS[::2], DEPTHS[1::2], labelled=False),
        make_passes(np.round(np.arange(40) * 1.25 + 0.026, 1)),
        make_passes(np.round(np.arange(40) * 0.625, 1)),
        make_passes(np.arange(60) * 5 + np.random.default_rng(0).uniform(-0.25, 0.25, 60)),
    ],
    ids=[
        "slabs",
        "slabs that each count from 1",
        "one rotation a slice",
        "outwards from the middle",
        "interleaved MR",
        "shuffled numbers",
        "1.25 mm rounded",
        "0.625 mm rounded",
        "jitter",
    ],
)
def test_one_volume_is_read(slices):
    assert len(read_series_from_files(slices).frames) == len(slices)
