"""Resampling and normalising a scan onto the model's grid, for training and inference alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import ClassVar, Self, override

import numpy as np
from scipy import ndimage

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.array_backend import NUMPY_BACKEND, Array, ArrayBackend
from oncontour_core.imaging.geometry import (
    AIR_HU,
    Floats,
    Grid,
    Image,
    Plane,
    compute_bounding_box,
    is_box_empty,
)
from oncontour_core.imaging.resampling import InterpolationOrder, Spline, resample_image
from oncontour_models.bundles.manifest import InputSpec, Range, Spacing, Task, ZScoreRegion
from oncontour_models.inference.anatomy import PIXEL_MM, Anatomy, compute_mr_body_mask
from oncontour_models.inference.scan_statistics import Statistics, measure_statistics
from oncontour_models.inference.sites import get_site

DIRECTIONS = dict(zip("LPSRAI", [*np.eye(3), *-np.eye(3)], strict=True))

_AXES_BY_PLANE: dict[Plane, str] = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}
_NNUNET_ANISOTROPY_THRESHOLD = 3
_FILTER_RADIUS = 16  # voxels of the scan
_MIN_SAMPLED_ROWS = 128  # for the mean and the standard deviation


@dataclass(frozen=True, eq=False)
class PreprocessedScan:
    """The network's inputs before they are cut into windows."""

    images: tuple[Image, ...]
    """One for each of the task's inputs, all on one grid, with voxels on the runtime's device."""
    anatomy: Anatomy
    """Of the first input, on a coarse axial grid."""
    statistics: Statistics
    """Of the first input. Empty if the site does not use them."""

    @property
    def image(self) -> Image:
        """The first input."""
        return self.images[0]


@dataclass(frozen=True, eq=False)
class NormalisedScan:
    """A scan with the mean and deviation that give its z-scores, or 0 and 1 for raw values."""

    image: Image
    mean: float
    standard_deviation: float
    spec: InputSpec
    padding_value: float

    @classmethod
    def from_scan(cls, scan: Image, task: Task, input_index: int = 0) -> Self:
        """Measure `scan` as the input `task.inputs[input_index]`."""
        spec = task.inputs[input_index]
        return cls(*_measure_scale(scan, spec.z_score), spec, task.padding_values[input_index])

    def resample_to(self, grid: Grid, backend: ArrayBackend = NUMPY_BACKEND) -> Image:
        """Return the normalised intensities on `grid`, padded outside the scan."""
        fill_value = self.mean + self.padding_value * self.standard_deviation
        source = self.image.crop(
            self.image.grid.compute_enclosing_box(grid.compute_corners_mm(), margin=_FILTER_RADIUS)
        )
        image = resample_image(source, grid, fill_value=fill_value, backend=backend)
        if self.spec.z_score == "none":
            return image
        return Image((image.voxels - self.mean) / self.standard_deviation, grid)


@dataclass(frozen=True)
class Preprocessor:
    """The default conventions for a task's grid, interpolation and windows."""

    task: Task

    window_overlap: ClassVar[float] = 0.25
    has_fixed_windows: ClassVar[bool] = False
    """Whether windows tile the whole image, wherever the anatomy, a prompt or a lesion is."""
    reflects_slices: ClassVar[bool] = True
    """Whether an image that is shorter than a window is extended by reflection, as in training."""

    def make_grid(self, scan_grid: Grid) -> Grid:
        """Return the grid on which the network sees a scan."""
        if self.task.is_planar:
            return _make_aligned_grid(scan_grid, _AXES_BY_PLANE[scan_grid.plane], self.task)
        return make_axial_grid(scan_grid, self.task.spacing_zyx_mm)

    def resample_inputs(self, scans: Sequence[Image], backend: ArrayBackend) -> tuple[Image, ...]:
        """Return each input's scan normalised, on the model grid of the first."""
        grid = self.make_grid(scans[0].grid)
        return tuple(
            NormalisedScan.from_scan(scan, self.task, index).resample_to(grid, backend)
            for index, scan in enumerate(scans)
        )

    def make_anatomy_image(self, scan: Image, resampled: Image, backend: ArrayBackend) -> Image:
        """Return `scan`'s raw intensities on a coarse axial grid, from `resampled` if possible."""
        if self.task.is_planar or self.task.z_score != "none":
            return _resample_coarsely(scan, self.task)
        step = max(1, round(PIXEL_MM / self.task.spacing_zyx_mm[2]))
        subsampled = resampled.crop(np.s_[:, ::step, ::step])
        return Image(backend.to_host(subsampled.voxels), subsampled.grid)

    def make_output_spline(self, source: Grid, target: Grid) -> Spline | None:
        """Return the interpolation of logits onto the scan's grid; None for the default filter."""
        return None


@dataclass(frozen=True)
class NnUnetPreprocessor(Preprocessor):
    """nnU-Net's conventions, for an imported model of one input."""

    axes: str

    window_overlap: ClassVar[float] = 0.5
    has_fixed_windows: ClassVar[bool] = True
    reflects_slices: ClassVar[bool] = False

    @override
    def make_grid(self, scan_grid: Grid) -> Grid:
        return _make_aligned_grid(scan_grid, self.axes, self.task)

    @override
    def resample_inputs(self, scans: Sequence[Image], backend: ArrayBackend) -> tuple[Image, ...]:
        (scan,), task = scans, self.task
        if (nonzero := scan.voxels != 0).any():
            scan = scan.crop(compute_bounding_box(nonzero))
        grid = self.make_grid(scan.grid)
        scan, mean, standard_deviation = _measure_scale(scan, task.z_score)
        voxels = (scan.voxels.astype(np.float32) - mean) / standard_deviation
        voxels = voxels.clip(task.channels[0].low, task.channels[0].high)
        image = resample_image(
            Image(voxels, scan.grid),
            grid,
            fill_value=task.padding_value,
            spline=_make_nnunet_spline(3, scan.grid, grid),
            backend=backend,
        )
        return (Image(image.voxels.clip(float(voxels.min()), float(voxels.max())), grid),)

    @override
    def make_anatomy_image(self, scan: Image, resampled: Image, backend: ArrayBackend) -> Image:
        return _resample_coarsely(scan, self.task)

    @override
    def make_output_spline(self, source: Grid, target: Grid) -> Spline:
        return _make_nnunet_spline(1, source, target)


def get_preprocessor(task: Task) -> Preprocessor:
    """Return the conventions with which `task`'s network was trained."""
    return NnUnetPreprocessor(task, task.nnunet.axes) if task.nnunet else Preprocessor(task)


def preprocess_scan(
    scan: Image,
    task: Task,
    backend: ArrayBackend = NUMPY_BACKEND,
    *,
    additional_scans: Sequence[Image] = (),
) -> PreprocessedScan:
    """Normalise all inputs, resample them onto the model grid of `scan`, and find its anatomy.

    `additional_scans` are those of `task.additional_inputs`, on any grid in the same frame of
    reference. Raises `UnusableInput` if one is absent, or lies outside `scan`.
    """
    _check_additional_scans(scan.grid, additional_scans, task)
    preprocessor, site = get_preprocessor(task), get_site(task)
    images = preprocessor.resample_inputs([scan, *additional_scans], backend)
    coarse = preprocessor.make_anatomy_image(scan, images[0], backend)
    anatomy = site.find_anatomy(coarse, task.modality)
    statistics = measure_statistics(coarse, anatomy.body, task) if site.uses_scan_statistics else {}
    return PreprocessedScan(images, anatomy, statistics)


def scale_to_channel(intensities: Array, channel: Range) -> Array:
    """Return a copy of `intensities` with the range `channel` mapped to 0…1, and clipped."""
    values = intensities.clip(channel.low, channel.high)
    values -= channel.low
    values *= 1 / (channel.high - channel.low)
    return values


def scale_to_channels(volumes: Sequence[Array], task: Task) -> list[Array]:
    """Return the network's image channels, from one array of intensities for each input."""
    return [
        scale_to_channel(intensities, channel)
        for intensities, spec in zip(volumes, task.inputs, strict=True)
        for channel in spec.channels
    ]


def make_model_grid(scan_grid: Grid, task: Task) -> Grid:
    """Return the grid on which `task`'s network sees a scan."""
    return get_preprocessor(task).make_grid(scan_grid)


def make_axial_grid(scan_grid: Grid, spacing_zyx_mm: Spacing) -> Grid:
    """Return an axial grid of `spacing_zyx_mm`, centred in the bounding box of `scan_grid`."""
    corners = scan_grid.compute_corners_mm()
    low, high = corners.min(axis=0), corners.max(axis=0)
    # Rounded down, or the first and last slice could fall outside a scan of thin slices.
    z, y, x = (int(n + 1e-3) + 1 for n in (high - low)[::-1] / spacing_zyx_mm)
    return Grid.axial((z, y, x), (low + high) / 2, spacing_zyx_mm)


def find_nearest_axes(scan_grid: Grid, directions: Floats) -> tuple[list[int], Floats]:
    """Return, for each of three `directions`, the scan's nearest axis and its step in mm."""
    steps = scan_grid.steps_zyx_mm
    cosines = directions @ (steps / np.linalg.norm(steps, axis=1, keepdims=True)).T
    order = list(max(permutations(range(3)), key=lambda p: np.abs(cosines[range(3), p]).sum()))
    return order, steps[order] * np.sign(cosines[range(3), order])[:, None]


def _make_aligned_grid(scan_grid: Grid, axes: str, task: Task) -> Grid:
    """Divide the scan's box, even if tilted, at the task's spacing. 2D keeps the slice count."""
    order, steps = find_nearest_axes(scan_grid, np.array([DIRECTIONS[letter] for letter in axes]))
    sizes = np.array(scan_grid.shape_zyx)[order]
    counts = np.round(sizes * np.linalg.norm(steps, axis=1) / task.spacing_zyx_mm).clip(min=1)
    if task.is_planar:
        counts[0] = sizes[0]
    steps *= (sizes / counts)[:, None]
    z, y, x = map(int, counts)
    return Grid.regular(
        (z, y, x), scan_grid.compute_corners_mm().mean(axis=0) - (counts - 1) / 2 @ steps, steps
    )


def _check_additional_scans(scan_grid: Grid, scans: Sequence[Image], task: Task) -> None:
    if missing := task.additional_inputs[len(scans) :]:
        raise UnusableInput(
            f"The model's input {missing[0].name!r} has no series.", code="input_missing"
        )
    for spec, scan in zip(task.additional_inputs, scans, strict=True):
        if is_box_empty(scan.grid.compute_enclosing_box(scan_grid.compute_corners_mm())):
            raise UnusableInput(
                f"The series of the model's input {spec.name!r} does not overlap that of "
                f"{task.input_name!r}. Send series of the same anatomy.",
                code="input_outside_scan",
            )


def _resample_coarsely(scan: Image, task: Task) -> Image:
    grid = make_axial_grid(scan.grid, (PIXEL_MM,) * 3)
    return resample_image(scan, grid, fill_value=AIR_HU if task.modality == "CT" else 0)


def _make_nnunet_spline(order: InterpolationOrder, source: Grid, target: Grid) -> Spline:
    """nnU-Net takes the nearest slice along one axis that is over 3 times coarser than another."""
    for grid in (source, target):
        spacing = np.linalg.norm(grid.steps_zyx_mm, axis=1)
        if spacing.max() > _NNUNET_ANISOTROPY_THRESHOLD * spacing.min() * (1 + 1e-6):
            coarsest = np.flatnonzero(np.isclose(spacing, spacing.max()))
            return Spline(order, grid.steps_zyx_mm[coarsest[0]] if len(coarsest) == 1 else None)
    return Spline(order, None)


def _measure_scale(scan: Image, region: ZScoreRegion) -> tuple[Image, float, float]:
    """Return `scan`, and the mean and standard deviation in `region`.

    For `non-zero`, the returned scan has the mean outside that region.
    """
    if region == "none":
        return scan, 0, 1
    values = scan.voxels
    if region == "body":
        step = max(1, min(scan.grid.shape_yx) // _MIN_SAMPLED_ROWS)
        sample = values[:, ::step, ::step].astype(np.float32)
        values = sample[compute_mr_body_mask(sample)]
    elif region == "non-zero":
        nonzero = ndimage.binary_fill_holes(values != 0)
        values = values[nonzero]
    if not values.size:
        return scan, 0, 1
    mean, standard_deviation = float(values.mean(dtype=float)), float(values.std(dtype=float))
    if region == "non-zero":
        scan = Image(np.where(nonzero, scan.voxels, np.float32(mean)), scan.grid)
    return scan, mean, max(standard_deviation, 1e-8)
