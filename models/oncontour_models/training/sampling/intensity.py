"""Intensity augmentation: differences between scanners and protocols, with the anatomy fixed."""

from functools import partial

from torch import Tensor

from oncontour_core.imaging.geometry import Floats
from oncontour_models.bundles.manifest import Task
from oncontour_models.training.generic_site import CropTransform, TrainingSite
from oncontour_models.training.recipe import Augmentation
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import Crop


def list_intensity_transforms(
    task: Task, site: TrainingSite, augmentation: Augmentation
) -> list[CropTransform]:
    """Return the transforms that `augmentation` enables. Each input varies independently."""
    transforms = site.list_intensity_transforms() if augmentation.intensity else []
    for index, spec in enumerate(task.inputs):
        if augmentation.intensity:
            transforms += [
                partial(_vary_hounsfield_units, index)
                if spec.z_score == "none"
                else partial(_vary_z_scores, index, spec.padding_value),
                partial(_blur, index),
            ]
        if augmentation.noise:
            width = min(channel.high - channel.low for channel in spec.channels)
            transforms.append(partial(_add_noise, index, augmentation.noise * width))
    return transforms


def blur_volume(values: Tensor, weights_zyx: Floats | tuple[float, ...]) -> Tensor:
    """Return `values` blurred: along each axis a voxel takes that weight from its neighbours."""
    for axis, weight in enumerate(weights_zyx):
        if weight and (size := values.shape[axis]) > 2:
            neighbours = values.narrow(axis, 0, size - 2) + values.narrow(axis, 2, size - 2)
            values = values.clone()
            values.narrow(axis, 1, size - 2).lerp_(neighbours.mul_(0.5), float(weight))
    return values


def _vary_hounsfield_units(index: int, crop: Crop, random_source: RandomSource) -> None:
    """Planning scans often have no contrast agent, unlike diagnostic ones."""
    hu = crop.volumes[index]
    if random_source.bernoulli(0.4):
        enhancement = (hu - 50).clamp_(0, random_source.uniform(80, 260))
        hu.sub_(enhancement, alpha=random_source.uniform(0.3, 0.95))
    hu.add_(random_source.rng.normal(0, 8))


def _vary_z_scores(
    index: int, padding_value: float, crop: Crop, random_source: RandomSource
) -> None:
    """A coil's bias field, and a mean and deviation that depend on the field of view."""
    values = crop.volumes[index]
    gain = (0.12 * random_source.draw_smooth_noise(values.shape, 120 / crop.spacing_zyx_mm)).exp_()
    varied = values * gain * random_source.uniform(0.75, 1.3) + random_source.rng.normal(0, 0.2)
    values.copy_(varied.where(values > padding_value + 0.1, padding_value))


def _blur(index: int, crop: Crop, random_source: RandomSource) -> None:
    """A soft reconstruction kernel, thick slices or breathing."""
    if random_source.bernoulli(0.45):
        weights = random_source.uniform(0, 0.55), *[random_source.uniform(0, 0.5)] * 2
        crop.volumes[index] = blur_volume(crop.volumes[index], weights)


def _add_noise(index: int, max_std: float, crop: Crop, random_source: RandomSource) -> None:
    values = crop.volumes[index]
    noise = random_source.draw_white_noise(values.shape)
    values.add_(noise, alpha=max_std * random_source.uniform(0, 1) ** 2)
