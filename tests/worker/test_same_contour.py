"""With the shipped model, the same anatomy gives the same contour however it was scanned."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import oncontour
from oncontour_core.imaging.geometry import Grid, Image
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.phantom import thorax
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.resampling import resample_mask
from oncontour_core.imaging.structures.reading import read_rois
from oncontour_core.imaging.structures.roi import union
from tests.support import scans

GRID = thorax.scanner_grid(shape_zyx=(92, 130, 196), spacing_zyx_mm=(3, 2, 1.8))
AROUND_LESION = Grid.axial((80, 80, 80), thorax.LESION_CENTRE_MM, (1, 1, 1))


@pytest.fixture(scope="module")
def contour_image(tmp_path_factory):
    def segment_from_files(image):
        result = oncontour.segment(
            scans.write_directory(ct_slices(image), tmp_path_factory.mktemp("ct"))
        )
        assert [structure.side for structure in result.report.structures] == ["right"]
        return resample_mask(
            union(read_rois(result.rtstruct, result.series), result.series.grid), AROUND_LESION
        )

    return segment_from_files


@pytest.fixture(scope="module")
def image():
    return thorax.scan_thorax(GRID)


@pytest.fixture(scope="module")
def reference(contour_image, image):
    return contour_image(image)


def make_centred_grid(shape, steps):
    return Grid.regular(shape, thorax.CENTRE_MM - (np.array(shape) - 1) / 2 @ steps, steps)


def test_contour_matches_phantom_lesion(reference):
    assert compute_dice(reference, thorax.lesion_mask(AROUND_LESION)) > 0.85


@pytest.mark.parametrize(
    ("axes", "signs"),
    [
        pytest.param((0, 1, 2), (-1, 1, -1), id="feet first"),
        pytest.param((0, 1, 2), (1, -1, -1), id="prone"),
        pytest.param((0, 2, 1), (1, 1, -1), id="on one side"),
        pytest.param((0, 1, 2), (1, 1, -1), id="mirrored"),
    ],
)
def test_contour_is_invariant_to_storage_order(contour_image, image, reference, axes, signs):
    voxels = image.voxels.transpose(axes)[*(slice(None, None, sign) for sign in signs)]
    steps = np.diag(GRID.spacing_zyx_mm)[list(axes), ::-1] * np.c_[list(signs)]
    assert (
        compute_dice(
            contour_image(Image(voxels, make_centred_grid(voxels.shape, steps))), reference
        )
        >= 0.98
    )


def make_uneven_grid():
    depths = np.r_[-138:0:6, 0:40:2, 40:140:4]
    origins = GRID.origins_mm[0] * (1, 1, 0) + np.outer(thorax.CENTRE_MM[2] + depths, (0, 0, 1))
    return Grid.from_slices(origins, GRID.step_y_mm, GRID.step_x_mm, GRID.shape_yx)


SAMPLINGS = {
    "sagittal": make_centred_grid((116, 140, 130), np.array([(3, 0, 0), (0, 0, -2), (0, 2, 0)])),
    "coronal": make_centred_grid((86, 140, 176), np.array([(0, 3, 0), (0, 0, -2), (2, 0, 0)])),
    "oblique": make_centred_grid(
        (110, 150, 180), Rotation.from_rotvec([0.2, -0.15, 0.3]).apply(np.diag([3, 2, 2])[:, ::-1])
    ),
    "gantry tilt": make_centred_grid(
        (110, 140, 176), np.array([(0, 0, 3), (0, 1.9, -0.62), (2, 0, 0)])
    ),
    "uneven steps": make_uneven_grid(),
    "prone, narrow pixels": thorax.scanner_grid(
        "FFP", shape_zyx=(70, 112, 352), spacing_zyx_mm=(4, 2.3, 1)
    ),
}


@pytest.mark.parametrize("grid", SAMPLINGS.values(), ids=SAMPLINGS)
def test_contour_is_invariant_to_sampling(contour_image, reference, grid):
    assert compute_dice(contour_image(thorax.scan_thorax(grid)), reference) >= 0.9
