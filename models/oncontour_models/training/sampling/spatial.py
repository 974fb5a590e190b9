"""Random spatial transforms (mirror, rotation, scale, elastic, local zoom) and crop extraction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from oncontour_core.imaging.geometry import Box, Floats, Shape, make_box
from oncontour_models.training.cases import MAX_LUNG_DISTANCE_MM, CaseKind, TrainingCase
from oncontour_models.training.recipe import Augmentation
from oncontour_models.training.sampling.random_source import RandomSource, upsample_field

_SLAB_ZOOM = 1.2  # a slab's spacing is nominal, and its tumour small
_ELASTIC_WAVE_COUNT = 4
_SLAB_BOUNDS_PROBABILITY = 0.15
_CUBE_BOUNDS_PROBABILITY = 0.45
_CUBE_HALF_WIDTH_MM = 46


_KNOT_STRIDE_ZYX = (4, 8, 8)  # voxels
_GPU_MEMORY_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class LocalZoom:
    """An enlargement by `factor` at an index of the case, which fades over `radius_mm`."""

    centre_zyx: Floats
    factor: float
    radius_mm: float


@dataclass(frozen=True, eq=False)
class SpatialTransform:
    """The mapping from the indices of a crop to those of its case."""

    case: TrainingCase
    shape_zyx: Shape
    matrix: Floats
    """With `offset`, takes an index of the crop to an index of the case."""
    offset: Floats
    bounds: list[tuple[int, int]]
    """The first and last index along z, or along z, y and x. Beyond them the case is mirrored:
    padding with air would identify a slab or a cube."""
    elastic_waves: Floats | None = None
    """(3, waves, 3): the frequencies, phases and amplitudes of the elastic deformation."""
    local_zoom: LocalZoom | None = None

    def to_case(self, index_zyx: Floats) -> Floats:
        """Map (..., 3) indices of the crop to the case, before reflection at `bounds`."""
        index = index_zyx @ self.matrix.T + self.offset
        if self.elastic_waves is not None:
            frequencies, phases, amplitudes = self.elastic_waves
            index = index + np.sin(index @ frequencies.T + phases[:, 0]) @ amplitudes
        if local_zoom := self.local_zoom:
            offsets = index - local_zoom.centre_zyx
            squares = np.square(offsets * self.case.spacing_zyx_mm).sum(axis=-1, keepdims=True)
            index = index - offsets * (1 - 1 / local_zoom.factor) * np.exp(
                -squares / local_zoom.radius_mm**2
            )
        return index

    def from_case(self, index_zyx: Floats) -> Floats:
        """Approximately invert `to_case`, for one index outside the local zoom."""
        inverse = np.linalg.inv(self.matrix)
        linear_index = inverse @ (index_zyx - self.offset)
        return np.asarray(linear_index - inverse @ (self.to_case(linear_index) - index_zyx))


def draw_transform(
    case: TrainingCase,
    target_zyx: Floats,
    shape_zyx: Shape,
    augmentation: Augmentation,
    random_source: RandomSource,
    *,
    on_tumour: bool = False,
    centred: bool = False,
) -> SpatialTransform:
    """Return a random transform whose crop contains the case index `target_zyx`.

    If `centred`, the target is near the centre, as a refiner sees a candidate. Otherwise it is
    anywhere, with as little padding as the case allows. `on_tumour` enables the local zoom.
    """
    rng, spacing = random_source.rng, np.array(case.spacing_zyx_mm)
    shape, extent = np.array(shape_zyx), np.array(case.shape_zyx)
    is_resampled = shape > 1
    matrix = np.diag(
        [
            -1.0 if axis in augmentation.mirror_axes and random_source.bernoulli(0.5) else 1.0
            for axis in range(3)
        ]
    )
    waves = local_zoom = None
    if random_source.bernoulli(augmentation.spatial_probability):
        angles = rng.normal(0, augmentation.rotation_std_degrees, 3) * (
            1,
            is_resampled[0] / 3,
            is_resampled[0] / 3,
        )
        zoom = random_source.uniform(augmentation.zoom.low, augmentation.zoom.high) * rng.uniform(
            0.92, 1.08, 3
        )
        if case.kind == CaseKind.SLAB:
            zoom *= random_source.uniform(1, _SLAB_ZOOM) * np.array(
                [random_source.uniform(1, 1.5), 1, 1]
            )
            angles[1:] = 0
        rotation = (
            Rotation.from_rotvec(angles, degrees=True).as_matrix() * spacing / spacing[:, None]
        )
        matrix = rotation @ matrix / np.where(is_resampled, zoom, 1)
        frequencies = rng.normal(0, 1 / 45, (_ELASTIC_WAVE_COUNT, 3)) * spacing
        amplitudes = (
            rng.normal(
                0, augmentation.elastic_mm / _ELASTIC_WAVE_COUNT**0.5, (_ELASTIC_WAVE_COUNT, 3)
            )
            / spacing
            * is_resampled
        )
        amplitudes[:, 0] *= case.kind != CaseKind.SLAB
        waves = np.array(
            [frequencies, rng.uniform(0, 2 * np.pi, (_ELASTIC_WAVE_COUNT, 3)), amplitudes]
        )
        if on_tumour and is_resampled[0] and random_source.bernoulli(0.5):
            factor, radius_mm = (
                random_source.uniform(1, augmentation.max_lesion_zoom),
                6.2 * case.tumour_cc ** (1 / 3),
            )
            median_zyx = np.median(case.load_sample_indices("tumour"), axis=0)
            local_zoom = LocalZoom(median_zyx, factor, 15 + 2.2 * factor * radius_mm)
    if centred:
        jitter_mm = rng.normal(0, 7 if random_source.bernoulli(0.75) else 20, 3).clip(-40, 40)
        centre = target_zyx + matrix @ (jitter_mm / spacing)
    else:
        centre = target_zyx + matrix @ (rng.uniform(-1, 1, 3) * (shape - 1) * (0.4, 0.35, 0.35))
        max_offset = np.maximum((extent - shape) / 2, 0) + np.array([2, 8, 8])
        centre = np.clip(centre, (extent - 1) / 2 - max_offset, (extent - 1) / 2 + max_offset)
    # Scans also get the bounds of cubes and slabs, or reflection would imply a real tumour.
    low, high = np.zeros(3), extent - 1.0
    mirrored_axis_count = 3 if case.kind == CaseKind.CUBE else 1
    if centred and case.kind != CaseKind.CUBE and random_source.bernoulli(_CUBE_BOUNDS_PROBABILITY):
        cube_centre, half_width = target_zyx + rng.normal(0, 3, 3), _CUBE_HALF_WIDTH_MM / spacing
        low, high = (
            (cube_centre - half_width).clip(low, high),
            (cube_centre + half_width).clip(low, high),
        )
        mirrored_axis_count = 3
    elif (
        is_resampled[0]
        and case.kind in (CaseKind.SCAN, CaseKind.NORMAL)
        and not on_tumour
        and random_source.bernoulli(_SLAB_BOUNDS_PROBABILITY)
    ):
        below, above = rng.integers(2, 9, 2)
        low[0], high[0] = max(target_zyx[0] - below, 0), min(target_zyx[0] + above, high[0])
    bounds = [(int(low[axis]), int(high[axis])) for axis in range(mirrored_axis_count)]
    offset = np.round(centre - matrix @ ((shape - 1) / 2))
    return SpatialTransform(case, shape_zyx, matrix, offset, bounds, waves, local_zoom)


@dataclass(frozen=True, eq=False)
class CropTarget:
    """The point for which a crop was drawn, and the lesion that is or may be added there."""

    kind: str = "random"
    """An attribute name of the recipe's `Mix`."""
    centre_zyx: Floats = field(default_factory=lambda: np.zeros(3))
    """An index of the crop."""
    radius_mm: float = 0
    is_central: bool = False


@dataclass(eq=False)
class Crop:
    """One training sample. Transforms change its tensors in place."""

    transform: SpatialTransform
    index_zyx: Tensor
    """(3, z, y, x): where in the case each voxel is from."""
    volumes: Tensor
    """(inputs, z, y, x), in Hounsfield units or z-scores."""
    labels: Tensor
    """(structures, z, y, x), from 0 to 1."""
    lung_distance_mm: Tensor
    """(z, y, x), negative inside the lungs. Empty if the case has no such layer."""
    target: CropTarget = field(default_factory=CropTarget)
    mimic_mask: Tensor | None = None
    """The solid parts of painted findings that are not labelled, such as collapsed lung."""
    alternative_label: Tensor | None = None
    """For a refiner: the label that simulated corrections lead to."""

    @property
    def values(self) -> Tensor:
        """A view of the first input."""
        return self.volumes[0]

    @property
    def label(self) -> Tensor:
        """A view of the first structure's label."""
        return self.labels[0]

    @property
    def is_annotated(self) -> tuple[bool, ...]:
        """For each structure, whether its label is known."""
        return self.transform.case.is_annotated

    @property
    def spacing_zyx_mm(self) -> Floats:
        return np.array(self.transform.case.spacing_zyx_mm)

    def is_left(self, index_zyx: Floats) -> bool:
        """Return whether an index of the crop is on the patient's left of the midline."""
        return bool(self.transform.to_case(index_zyx)[2] > self.transform.case.midline_column)

    def compute_left_offsets_mm(self) -> Tensor:
        """Return (z, y, x): each voxel's distance from the midline, positive on the left."""
        return (
            self.index_zyx[2] - self.transform.case.midline_column
        ) * self.transform.case.spacing_zyx_mm[2]


class DeviceCaseCache:
    """Reads cases from disk, and keeps on a GPU as many as fit in a fifth of its memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[tuple[Path, str], Tensor] = {}
        self._free_bytes = (
            _GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
            if device.type == "cuda"
            else 0
        )

    def read_box(
        self,
        case: TrainingCase,
        name: Literal["voxels", "source_lesion"],
        box: Box = np.s_[:, :, :],
    ) -> Tensor:
        """Return `box` of the case's array `name` as float32 (layers, z, y, x) on the device."""
        key = (case.directory, name)
        if key not in self._tensors:
            array = case.load_array(name)
            if array.nbytes > self._free_bytes:
                return torch.from_numpy(np.array(array[:, *box])).to(self._device).float()
            self._free_bytes -= array.nbytes
            self._tensors[key] = torch.from_numpy(np.array(array)).to(self._device)
        return self._tensors[key][:, *box].float()


def extract_crop(
    transform: SpatialTransform,
    case_cache: DeviceCaseCache,
    random_source: RandomSource,
    *,
    fill_values: Sequence[float],
) -> Crop:
    """Sample the crop of `transform`, padding each input with its entry in `fill_values`.

    The transform is evaluated at a few knots, and the device interpolates between them.
    """
    axes = [
        np.linspace(0, n - 1, -(-(n - 1) // step) + 1)
        for n, step in zip(transform.shape_zyx, _KNOT_STRIDE_ZYX, strict=True)
    ]
    knots = transform.to_case(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1))
    index = upsample_field(
        random_source.to_tensor(np.moveaxis(knots, -1, 0)[None]), transform.shape_zyx
    )
    low, high = knots.min(axis=(0, 1, 2)), knots.max(axis=(0, 1, 2))
    for axis, bounds in enumerate(transform.bounds):
        if low[axis] < bounds[0] or high[axis] > bounds[1]:
            index[axis] = reflect_index(index[axis], bounds)
            reached = reflect_index(np.arange(np.floor(low[axis]), high[axis] + 1), bounds)
            low[axis], high[axis] = reached.min(), reached.max()
    last = np.array(transform.case.shape_zyx) - 1
    low, high = np.floor(low).clip(0, last), np.ceil(high).clip(0, last) + 1
    layers = sample_layers(
        case_cache.read_box(transform.case, "voxels", make_box(low, high)),
        index,
        random_source,
        corner=low,
    )
    input_count, structure_count = transform.case.input_count, len(transform.case.is_annotated)
    volumes, labels, distances = layers.tensor_split([input_count, input_count + structure_count])
    for volume, fill_value in zip(volumes, fill_values, strict=True):
        volume.add_(fill_value)
    distance_mm = distances[0] + MAX_LUNG_DISTANCE_MM if len(distances) else layers.new_empty(0)
    return Crop(transform, index, volumes, labels, distance_mm)


def sample_layers(
    layers: Tensor, index_zyx: Tensor, random_source: RandomSource, *, corner: Floats
) -> Tensor:
    """Interpolate `layers`, whose first voxel is at `corner`, at `index_zyx`; 0 outside."""
    scale = 2 / np.array(layers.shape[1:])
    shift, factor = random_source.to_tensor([((0.5 - corner) * scale - 1)[::-1], scale[::-1]])
    coordinates = torch.addcmul(shift, torch.stack(index_zyx.unbind()[::-1], dim=-1), factor)
    if layers.shape[1] == 1:  # in 2D it is several times faster
        flat = torch.nn.functional.grid_sample(
            layers[None, :, 0], coordinates[..., :2].flatten(0, 1)[None], align_corners=False
        )
        return flat.view(-1, *coordinates.shape[:3])
    return torch.nn.functional.grid_sample(layers[None], coordinates[None], align_corners=False)[0]


def reflect_index[Z: (Tensor, Floats)](index: Z, bounds: tuple[int, int]) -> Z:
    """Reflect `index` into the inclusive range `bounds`."""
    first, span = bounds[0], max(bounds[1] - bounds[0], 1e-6)
    return first + span - abs((index - first) % (2 * span) - span)
