"""Simulated corrections, which teach a refiner to follow prompts.

Masks are (batch, z, y, x). Nothing is read back from the device.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, interpolate

from oncontour_core.imaging.prompts import POINT_RADIUS_MM
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.sampling.random_source import RandomSource

_FIRST_PROMPT_PROBABILITY = 0.15
_BOX_PROBABILITY = 0.4  # of first prompts
_SLICE_PROBABILITY = 0.4
_SLICE_AXIS_INTERVALS = ((0, 0.84), (0.84, 0.92), (0.92, 1))
_MAX_BOX_MARGIN_MM = 10
_DICE_SMOOTHING_VOXELS = 30
_SPATIAL = (1, 2, 3)


class CorrectionSimulator:
    """Carries crops into the next step with a prompt at their errors: no extra forward pass."""

    def __init__(self, recipe: Recipe) -> None:
        self.carried: list[Tensor] = []
        """The inputs and targets that join the next batch."""
        self._carried_count = recipe.schedule.carried_count
        self._spacing_zyx_mm = recipe.task.spacing_zyx_mm

    def extend_batch(
        self, inputs: Tensor, targets: Tensor, alternatives: Tensor, random_source: RandomSource
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Give some new crops a first prompt, and append the carried crops.

        `targets` and `alternatives` are (batch, layers, z, y, x), the tumour first. A crop learns
        its alternative once it has a prompt. Returns the three arguments for the whole batch.
        """
        reference = alternatives[:, 0] > 0.5
        prompts = self._draw_correction(torch.zeros_like(reference), reference, random_source)
        boxes = torch.stack(
            [torch.zeros_like(reference), self._draw_box(reference, random_source)], dim=1
        )
        is_boxed, is_prompted = (
            random_source.draw_uniform_tensor(len(reference), 1, 1, 1, 1) < probability
            for probability in (_BOX_PROBABILITY, _FIRST_PROMPT_PROBABILITY)
        )
        inputs[:, -2:] = torch.where(is_boxed, boxes, prompts) & is_prompted
        targets = torch.where(is_prompted, alternatives, targets)
        count = self._carried_count
        carried_inputs, carried_targets = self.carried or (inputs[:count], targets[:count])
        return (
            torch.cat([inputs, carried_inputs]).contiguous(memory_format=torch.channels_last_3d),
            torch.cat([targets, carried_targets]),
            torch.cat([alternatives, carried_targets]),
        )

    def carry_errors(
        self, inputs: Tensor, alternatives: Tensor, predicted: Tensor, random_source: RandomSource
    ) -> None:
        """Keep crops for the next step, the worse ones more often, each with one more prompt."""
        reference = alternatives[:, 0] > 0.5
        overlap, total = (predicted & reference).sum(_SPATIAL), predicted.sum(_SPATIAL)
        total += reference.sum(_SPATIAL)
        dice = (2 * overlap + _DICE_SMOOTHING_VOXELS) / (total + _DICE_SMOOTHING_VOXELS)
        priority = (1.03 - dice).clamp(max=0.35) * random_source.draw_uniform_tensor(len(dice))
        priority[len(dice) - self._carried_count :] *= 0.8
        chosen = priority.topk(self._carried_count).indices
        inputs = inputs[chosen]
        correction = self._draw_correction(predicted[chosen], reference[chosen], random_source)
        inputs[:, -2:] = (inputs[:, -2:] > 0) | correction
        self.carried = [inputs, alternatives[chosen]]

    def _draw_correction(
        self, predicted: Tensor, reference: Tensor, random_source: RandomSource
    ) -> Tensor:
        """(batch, 2, z, y, x): a corrected slice or a point, as include and exclude masks."""
        errors = torch.stack([reference & ~predicted, predicted & ~reference], dim=1)
        plane = _draw_plane(errors.any(dim=1), random_source)
        is_slice = (
            random_source.draw_uniform_tensor(len(reference), 1, 1, 1, 1) < _SLICE_PROBABILITY
        )
        slices = torch.stack([plane & reference, plane & ~reference], dim=1)
        return torch.where(is_slice, slices, self._draw_point(errors, random_source))

    def _draw_point(self, errors: Tensor, random_source: RandomSource) -> Tensor:
        """A ball at a random voxel deep inside the errors, in the channel of that error."""
        depth = avg_pool3d(errors.float(), 2, ceil_mode=True)
        for _ in range(2):
            depth = avg_pool3d(depth, 3, 1, 1)
        noise = random_source.draw_uniform_tensor(len(errors), 2, 7, 7, 7)
        score = (depth + 1e-4) * interpolate(noise, depth.shape[2:], mode="trilinear")
        score = interpolate(score, errors.shape[2:], mode="trilinear") * errors
        peak, index = score.flatten(1).max(dim=1)
        squares = torch.where(peak > 0, 0, torch.inf).view(-1, 1, 1, 1, 1)
        steps_mm = (2 * POINT_RADIUS_MM, *self._spacing_zyx_mm)  # no ball spans both channels
        for axis in (4, 3, 2, 1):
            size = errors.shape[axis]
            offsets = torch.arange(size, device=errors.device) - (index % size)[:, None]
            shape = [len(errors), *(size if other == axis else 1 for other in range(1, 5))]
            squares = squares + (offsets * steps_mm[axis - 1]).square().view(shape)
            index = index // size
        return squares <= POINT_RADIUS_MM**2

    def _draw_box(self, reference: Tensor, random_source: RandomSource) -> Tensor:
        """Everything outside a loose box around the label; nothing for an empty label."""
        outside = torch.zeros_like(reference)
        for axis, step_mm in zip(_SPATIAL, self._spacing_zyx_mm, strict=True):
            present = reference.any(dim=_get_other_axes(axis), keepdim=True)
            position_mm = step_mm * torch.ones_like(present).cumsum(dim=axis)
            below, above = _MAX_BOX_MARGIN_MM * random_source.draw_uniform_tensor(
                2, len(reference), 1, 1, 1
            )
            low = position_mm.where(present, torch.inf).amin(dim=axis, keepdim=True)
            high = position_mm.where(present, -torch.inf).amax(dim=axis, keepdim=True)
            outside |= (position_mm < low - below) | (position_mm > high + above)
        return outside & reference.any(dim=_SPATIAL, keepdim=True)


def _draw_plane(error: Tensor, random_source: RandomSource) -> Tensor:
    """One plane with much error in it, mostly axial."""
    plane, choice = torch.zeros_like(error), random_source.draw_uniform_tensor(len(error), 1, 1, 1)
    for axis, (low, high) in zip(_SPATIAL, _SLICE_AXIS_INTERVALS, strict=True):
        areas = error.sum(dim=_get_other_axes(axis), keepdim=True)
        score = areas * random_source.draw_uniform_tensor(*areas.shape).sqrt()
        is_best = (score == score.amax(dim=axis, keepdim=True)) & (score > 0)
        plane |= is_best & (choice >= low) & (choice < high)
    return plane


def _get_other_axes(axis: int) -> list[int]:
    return [other for other in _SPATIAL if other != axis]
