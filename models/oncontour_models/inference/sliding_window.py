"""Sliding windows with Gaussian blending, for any runtime and on any device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from oncontour_core.errors import UnusableModel
from oncontour_core.imaging.array_backend import Array
from oncontour_core.imaging.geometry import Box, Image, Shape, compute_bounding_box, make_box
from oncontour_models.bundles.manifest import Task
from oncontour_models.inference.preprocessing import (
    Preprocessor,
    get_preprocessor,
    scale_to_channels,
)
from oncontour_models.inference.runtime import Runtime

MirrorAxes = tuple[int, ...]

COARSE_PASS_OVERLAP = 0.125
_SIGMA_FRACTION = 1 / 8  # of the window
_UNCOVERED_LOG_ODDS = -20
_EPSILON = 1e-30


def compute_window_starts(
    extent: slice, window_size: int, image_size: int, overlap: float = Preprocessor.window_overlap
) -> list[int]:
    """Return the starts of the fewest windows that cover `extent` along one axis.

    They are centred on it and lie inside the image, or start below 0 if the image is shorter than a
    window. `overlap` is a fraction of `window_size`.
    """
    low, high, _ = extent.indices(image_size)
    if image_size <= window_size:
        return [-((window_size - image_size) // 2)]
    length = max(high - low, window_size)
    first = min(max((low + high - length) // 2, 0), image_size - length)
    count = math.ceil((length - window_size) / max(1, int(window_size * (1 - overlap)))) + 1
    return [first + round(offset) for offset in np.linspace(0, length - window_size, count)]


@dataclass(frozen=True)
class _Window:
    shape: Shape
    mirror: MirrorAxes
    in_image: Box
    in_window: Box


class SlidingWindowAccumulator:
    """The Gaussian-weighted mean log-odds of all windows predicted on one preprocessed scan."""

    def __init__(
        self,
        images: Sequence[Image],
        runtime: Runtime,
        task: Task,
        on_progress: Callable[[float], None] = lambda _progress: None,
    ) -> None:
        """Take one image for each of `task`'s inputs, all on one grid.

        `on_progress` receives the completed fraction of the windows planned so far.
        """
        self.grid, self.task, self.preprocessor = images[0].grid, task, get_preprocessor(task)
        self._images, self._runtime, self._on_progress = images, runtime, on_progress
        self._backend = backend = runtime.backend
        self._sums = backend.zeros((task.class_count - 1, *self.grid.shape_zyx))
        self._weights = backend.zeros(self.grid.shape_zyx)
        self._completed: list[_Window] = []

    def predict_region(
        self, region: Box, mirrors: Sequence[MirrorAxes] = ((),), *, coarse_pass: bool = False
    ) -> None:
        """Cover `region` with windows, once for each of `mirrors`, and accumulate their logits.

        A `coarse_pass` uses the task's smaller windows, if it has any, with less overlap. The batch
        size is halved whenever the device runs out of memory.
        """
        task = self.task
        shape, overlap = task.window_zyx, self.preprocessor.window_overlap
        if coarse_pass and task.scout_zyx:
            shape, overlap = task.scout_zyx, COARSE_PASS_OVERLAP
        axes = zip(region, shape, self.grid.shape_zyx, strict=True)
        starts = product(*(compute_window_starts(*axis, overlap) for axis in axes))
        pending = [
            self._make_window(start, shape, mirror) for start in starts for mirror in mirrors
        ]
        z, y, x = (self._backend.to_device(_compute_gaussian(size)) for size in shape)
        importance_map = z[:, None, None] * (y[:, None] * x)
        while pending:
            self._on_progress(len(self._completed) / (len(self._completed) + len(pending)))
            batch = pending[: self._runtime.batch_size]
            try:
                logits = self._runtime.predict(self._extract_batch(batch))
            except MemoryError:
                if self._runtime.batch_size == 1:
                    raise
                self._runtime.batch_size //= 2
                continue
            for window, window_logits in zip(batch, logits, strict=False):
                self._accumulate(window, window_logits, importance_map[window.in_window])
            self._completed += batch
            del pending[: len(batch)]

    def find_uncovered_box(self, box: Box) -> Box | None:
        """Return the bounding box of the voxels in `box` that no window has covered, or None."""
        corner = np.array([side.start for side in box])
        covered = np.zeros([side.stop - side.start for side in box], bool)
        for window in self._completed:
            low, high = np.transpose([(side.start, side.stop) for side in window.in_image])
            covered[make_box((low - corner).clip(0), (high - corner).clip(0))] = True
        if covered.all():
            return None
        low, high = np.transpose(
            [(side.start, side.stop) for side in compute_bounding_box(~covered)]
        )
        return make_box(low + corner, high + corner)

    def compute_log_odds(self) -> list[Image]:
        """Return each class's log-odds against the background, on the box that the windows span.

        Raises `UnusableModel` if they contain NaN or infinity.
        """
        sides = np.array(
            [[(side.start, side.stop) for side in window.in_image] for window in self._completed]
        )
        box = make_box(sides[..., 0].min(axis=0), sides[..., 1].max(axis=0))
        log_odds = self._sums[(slice(None), *box)] + _UNCOVERED_LOG_ODDS * _EPSILON
        log_odds /= self._weights[box] + _EPSILON
        fields = self._backend.to_host(log_odds)
        if not np.isfinite(fields.sum()):
            raise UnusableModel(
                'The network\'s logits contain NaN or infinity. Set runtime.precision = "f32".',
                code="non_finite_logits",
            )
        return [Image(field, self.grid.crop(box)) for field in fields]

    def _make_window(self, start: tuple[int, ...], shape: Shape, mirror: MirrorAxes) -> _Window:
        low = np.maximum(start, 0)
        high = np.minimum(np.add(start, shape), self.grid.shape_zyx)
        return _Window(shape, mirror, make_box(low, high), make_box(low - start, high - start))

    def _extract_batch(self, batch: list[_Window]) -> Array:
        """Return a batch of full size, since a GPU library re-plans for each new input shape."""
        task, shape = self.task, batch[0].shape
        paddings = scale_to_channels(
            [np.array([float(value)]) for value in task.padding_values], task
        )
        inputs = self._backend.zeros((self._runtime.batch_size, len(paddings), *shape))
        for channels, window in zip(inputs, batch, strict=False):
            volumes = [image.voxels[window.in_image] for image in self._images]
            box, slice_count = window.in_window, len(volumes[0])
            if slice_count < shape[0] and self.preprocessor.reflects_slices:
                ends = (box[0].start, shape[0] - box[0].stop)
                indices = np.pad(np.arange(slice_count), ends, mode="reflect").tolist()
                volumes, box = [volume[indices] for volume in volumes], (slice(None), *box[1:])
            scaled = scale_to_channels(volumes, task)
            for channel, values, (padding,) in zip(channels, scaled, paddings, strict=True):
                if padding:
                    channel[...] = float(padding)
                channel[box] = values
            if window.mirror:
                channels[...] = self._apply_mirror(channels, window)
        return inputs

    def _accumulate(self, window: _Window, logits: Array, importance_map: Array) -> None:
        if tuple(logits.shape) != (expected_shape := (self.task.class_count, *window.shape)):
            raise UnusableModel(
                f"The network gives logits of shape {tuple(logits.shape)}, and its manifest needs "
                f"{expected_shape}. Export the model again.",
                code="logits_shape_mismatch",
            )
        valid_logits = self._apply_mirror(logits, window)[(slice(None), *window.in_window)]
        log_odds = valid_logits[1:] - valid_logits[0]
        log_odds *= importance_map
        self._sums[(slice(None), *window.in_image)] += log_odds
        self._weights[window.in_image] += importance_map

    def _apply_mirror(self, channels: Array, window: _Window) -> Array:
        axes = tuple(axis + 1 for axis in window.mirror)
        return self._backend.xp.flip(channels, axes) if axes else channels


def _compute_gaussian(size: int) -> NDArray[np.float64]:
    """Return the weights along one axis, with the peak at the index that nnU-Net uses."""
    return np.exp(-0.5 * ((np.arange(size) - size // 2) / (_SIGMA_FRACTION * size)) ** 2)
