"""The bounds on the memory that approved structure sets take."""

import threading
import time
import weakref

import numpy as np
import pytest
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.phantom.writing import encode_file
from oncontour_core.imaging.structures.reading import RoiContours
from oncontour_service.feedback import limits, matching
from oncontour_service.feedback.limits import NotScoredError
from oncontour_service.settings import FeedbackSettings
from tests.support import scans
from tests.support.errors import raises_code
from tests.support.structure_sets import make_approved_rtstruct

GRID = Grid.axial((600, 512, 512), (0, 0, 0), (1, 1, 1))


def test_tasks_run_on_one_thread_and_a_failed_one_frees_its_arrays():
    def get_thread_id():
        time.sleep(0.002)  # so that a larger pool would start a second thread
        return threading.get_ident()

    futures = [limits.submit_serially(get_thread_id) for _ in range(20)]
    assert len({future.result() for future in futures}) == 1
    references = []

    def allocate_and_fail():
        array = np.zeros(3)
        references.append(weakref.ref(array))
        raise NotScoredError("refused")

    error = limits.submit_serially(allocate_and_fail).exception()
    assert (type(error), references[0]()) == (NotScoredError, None)


@pytest.mark.parametrize(("roi_index", "is_refused"), [(0, False), (1, True)])
def test_points_are_counted_before_decoding_and_only_in_the_gtv(roi_index, is_refused):
    dataset = make_approved_rtstruct(scans.make_thorax_slices())
    text, tag = b"x\\" * 3 * limits.MAX_POINTS, Tag("ContourData")
    contour = dataset.ROIContourSequence[roi_index].ContourSequence[0]
    contour[tag] = RawDataElement(tag, None, len(text), text, 0, True, True)
    arguments = (matching.parse_structure_set(encode_file(dataset)), FeedbackSettings())
    if is_refused:
        with raises_code("too_many_points", NotScoredError):
            matching.read_gtv_candidates(*arguments)
    else:
        assert [region.name for region in matching.read_gtv_candidates(*arguments)] == ["GTV-1"]


def make_square(z, y, x):
    return [(z, y, x), (z, y + 3, x), (z, y + 3, x + 3), (z, y, x + 3)]


@pytest.mark.parametrize(
    ("outlines_zyx", "expected_code"),
    [
        ([make_square(5, 9, 4 * index) for index in range(101)], "too_many_outlines"),
        ([[(5, 500 * (index % 2), index / 2) for index in range(1000)]], "outline_too_long"),
        ([make_square(0, 0, 0), make_square(599, 508, 508)], "gtv_extent_too_large"),
    ],
)
def test_gtv_past_a_limit_is_refused_before_it_is_filled(outlines_zyx, expected_code):
    dataset = make_approved_rtstruct(scans.make_thorax_slices())
    summary = matching.parse_structure_set(encode_file(dataset)).summary
    region = RoiContours(
        "GTV-1", "", "1.2", list(map(GRID.index_to_patient, outlines_zyx)), xor=False
    )
    with raises_code(expected_code, NotScoredError):
        matching.select_gtv_regions([region], summary, FeedbackSettings(), GRID, [])


def test_surface_limit_refuses_stripes_and_accepts_a_solid_of_the_same_extent():
    voxels = np.ones((70, 256, 256), bool)
    grid = Grid.axial(voxels.shape, (0, 0, 0), (1, 1, 1))
    limits.check_surface(Mask(voxels, grid))
    voxels[::2] = False
    with raises_code("gtv_surface_too_large", NotScoredError):
        limits.check_surface(Mask(voxels, grid))
