"""Finding where a network predicts a false lesion, so that crops can be drawn there again."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, max_pool3d

from oncontour_core.imaging.geometry import Floats, Shape

HardNegative = tuple[int, float, float, float]
"""A case's index in the sampler's list, and a (z, y, x) index in that case."""

_BLOCK_ZYX = (4, 8, 8)
_MIN_FALSE_FRACTION = 0.1  # of a block


def find_false_positive_blocks(predicted: Tensor, labels: Tensor) -> Tensor:
    """Return (batch, 2): each crop's largest false fraction of a block, and that block's index.

    Both arguments are (batch, z, y, x). Blocks that touch the label do not count.
    """
    block = _get_block_shape(tuple(predicted.shape[1:]))
    is_near_label = max_pool3d(max_pool3d(labels[:, None], block, ceil_mode=True), 3, 1, 1) > 0
    fractions = avg_pool3d(predicted[:, None].float(), block, ceil_mode=True) * ~is_near_label
    fraction, block_index = fractions.flatten(1).max(dim=1)
    return torch.stack([fraction, block_index.float()], dim=1)


def locate_false_positive(fraction: float, block_index: float, shape_zyx: Shape) -> Floats | None:
    """Return the centre of that block in a crop of `shape_zyx`; None if `fraction` is small."""
    if fraction < _MIN_FALSE_FRACTION:
        return None
    block = np.array(_get_block_shape(shape_zyx))
    index = np.unravel_index(int(block_index), -(-np.array(shape_zyx) // block))
    return np.asarray(index * block + (block - 1) / 2)


def _get_block_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(min, _BLOCK_ZYX, shape))
