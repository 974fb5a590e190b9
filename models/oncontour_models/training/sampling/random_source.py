"""Seeded randomness: single numbers on the host, and whole fields on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from oncontour_core.imaging.geometry import Floats


class RandomSource:
    """Random values for one batch. Nothing is read back from the device: a GPU would stall."""

    def __init__(self, seed: Sequence[int], device: torch.device) -> None:
        self.rng = np.random.default_rng(seed)
        self.device = device
        self._generator = torch.Generator("cuda" if device.type == "cuda" else "cpu")
        self._generator.manual_seed(int(self.rng.integers(2**63)))

    def bernoulli(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.rng.random() < probability

    def uniform(self, low: float, high: float) -> float:
        """Return a uniform sample between `low` and `high`."""
        return low + (high - low) * self.rng.random()

    def choice[T](self, options: Sequence[T], weights: Sequence[float]) -> T:
        """Return one of `options`, in proportion to `weights`."""
        bounds = np.cumsum(weights)
        return options[int(np.searchsorted(bounds, self.rng.random() * bounds[-1], "right"))]

    def draw_direction(self) -> Floats:
        """Return a uniformly distributed unit vector."""
        vector = self.rng.standard_normal(3)
        return np.asarray(vector / np.linalg.norm(vector))

    def draw_rotation(self) -> Floats:
        """Return a random orthogonal 3×3 matrix, which may also mirror."""
        return np.asarray(
            np.linalg.qr(self.rng.standard_normal((3, 3)))[0] * self.rng.choice((-1, 1), 3)
        )

    def draw_white_noise(self, shape: Sequence[int]) -> Tensor:
        """Return standard normal noise on the device."""
        return torch.randn(*shape, generator=self._generator, device=self.device)

    def draw_uniform_tensor(self, *shape: int) -> Tensor:
        """Return uniform noise from 0 to 1 on the device."""
        return torch.rand(*shape, generator=self._generator, device=self.device)

    def draw_smooth_noise(self, shape: Sequence[int], scale: ArrayLike) -> Tensor:
        """Return noise of about unit deviation, correlated over `scale` voxels."""
        coarse = self.draw_white_noise(
            (1, 1, *(np.ceil(np.divide(shape, scale)).astype(int) + 1).tolist())
        )
        return upsample_field(coarse.mul_(1.5), shape)[0]

    def to_tensor(self, values: ArrayLike) -> Tensor:
        """Copy `values` to the device as float32, without blocking."""
        return torch.from_numpy(np.array(values, np.float32)).to(self.device, non_blocking=True)


def upsample_field(coarse: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolate (1, layers, …) to (layers, *shape), with aligned corners."""
    fine: Tensor = torch.nn.functional.interpolate(
        coarse, tuple(shape), mode="trilinear", align_corners=True
    )
    return fine[0]
