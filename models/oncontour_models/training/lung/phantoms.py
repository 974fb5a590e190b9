"""Random plastic thoraxes to train on, since physicists check an installation with such phantoms.

A network that has seen only patients takes their smooth, uniform walls for tumour.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from oncontour_core.imaging.geometry import Grid, Image
from oncontour_models.bundles.manifest import Spacing

_SIZE_ZYX_MM = np.array([270, 280, 380])


def generate_thorax_phantom(
    spacing_zyx_mm: Spacing, seed: int
) -> tuple[Image, NDArray[np.float32]]:
    """Return a phantom with no lesion, and its signed distance from the lungs in mm."""
    rng = np.random.default_rng(seed)
    nz, ny, nx = np.round(_SIZE_ZYX_MM / spacing_zyx_mm).astype(int).tolist()
    grid = Grid.axial((nz, ny, nx), (0, 0, 0), spacing_zyx_mm)
    axes = [
        ((index - (size - 1) / 2) * step).astype(np.float32)
        for index, size, step in zip(
            np.ogrid[:nz, :ny, :nx], grid.shape_zyx, spacing_zyx_mm, strict=True
        )
    ]

    def measure_ellipsoid_mm(
        centre_zyx: tuple[float, ...], radii_zyx: tuple[float, ...]
    ) -> np.ndarray:
        squares = [((a - c) / r) ** 2 for a, c, r in zip(axes, centre_zyx, radii_zyx, strict=True)]
        return np.asarray((np.sqrt(sum(squares)) - 1) * min(radii_zyx), np.float32)

    depth, width = rng.uniform(90, 125), rng.uniform(140, 180)
    body = measure_ellipsoid_mm((0, 0, 0), (rng.uniform(350, 2000), depth, width))
    length = np.float64(rng.choice([rng.uniform(80, 140), 1000], p=[0.8, 0.2]))
    lungs = np.minimum.reduce(
        [
            measure_ellipsoid_mm(
                (rng.normal(0, 8), rng.normal(0, 7), side * width * rng.uniform(0.42, 0.5)),
                (length, depth * rng.uniform(0.55, 0.75), width * rng.uniform(0.28, 0.38)),
            )
            for side in (-1, 1)
        ]
    )
    heart = measure_ellipsoid_mm((-35, -25, rng.uniform(10, 30)), tuple(rng.uniform(38, 60, 3)))
    lungs = np.maximum(lungs, body + 10)
    if rng.random() < 0.6:
        lungs = np.maximum(lungs, -heart)

    tissue = rng.uniform(-10, 60)
    hu = np.full(grid.shape_zyx, -1000, np.float32)
    for distance_mm, value in (
        (body, rng.choice([tissue, -90])),
        (body + 10, tissue),
        (heart, tissue + rng.uniform(0, 15)),
        (lungs, rng.uniform(-880, -680)),
        (measure_ellipsoid_mm((0, 0.6 * depth, 0), (2000, 17, 17)), rng.uniform(200, 800)),
    ):
        hu += expit(-distance_mm / 0.5) * (float(value) - hu)
    hu += rng.uniform(0, 12) * rng.standard_normal(hu.shape, np.float32)
    return Image(hu, grid), lungs
