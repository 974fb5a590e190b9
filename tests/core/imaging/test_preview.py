import io

import numpy as np
import pytest
from PIL import Image as Bitmap
from scipy import ndimage
from scipy.spatial.transform import Rotation

from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.preview import encode_preview
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import COLOURS


@pytest.mark.parametrize("degrees", [0, 25])
def test_outline_surrounds_the_lesion_in_each_view(degrees):
    steps = Rotation.from_euler("x", degrees, degrees=True).apply(np.diag([3, 2, 2])[:, ::-1])
    grid = Grid.regular((30, 50, 60), (10, -90, 300), steps)
    voxels = np.zeros(grid.shape_zyx, bool)
    voxels[3:12, 30:44, 8:20] = True
    content = encode_preview(Image(voxels * 1400 - 1000, grid), [Roi("GTV", Mask(voxels, grid))])
    for panel in np.split(np.array(Bitmap.open(io.BytesIO(content)))[64:], 3, axis=1):
        inside = ndimage.binary_fill_holes((panel[:, 30:-30] == COLOURS[0]).all(axis=-1))
        bright = (panel[:, 30:-30] > 128).all(axis=-1)
        assert inside[bright].all()
        assert bright.sum() > 0.7 * inside.sum() > 400
