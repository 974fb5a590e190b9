"""Calibration from a lesion's mean probability to its expected Dice on validation patients."""

import numpy as np
import torch
from scipy import ndimage
from scipy.optimize import minimize
from scipy.special import logit

from oncontour_core.imaging.geometry import Grid, Image
from oncontour_models.bundles.manifest import Calibration
from oncontour_models.inference.postprocessing import find_components
from oncontour_models.training.sampling.crop_sampler import CropSampler
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.trainer import Trainer

CalibrationPoint = tuple[float, float]

_MIN_POINTS = 50


@torch.no_grad()
def collect_calibration_points(trainer: Trainer, sampler: CropSampler) -> list[CalibrationPoint]:
    """Return the mean probability and the Dice of each lesion predicted in validation crops.

    The Dice is against the labelled lesions that it touches, and so 0 for a false positive.
    """
    recipe, points = trainer.recipe, list[CalibrationPoint]()
    task, shape = recipe.task, recipe.schedule.patch_size_zyx
    for index in range(recipe.schedule.calibration_crop_count):
        crop = sampler.draw_crop(shape, RandomSource([recipe.seed, index], sampler.device))
        logits = trainer.predict(sampler.build_input_batch([crop]))[0].float().cpu().numpy()
        grid = Grid.axial(shape, (0, 0, 0), crop.spacing_zyx_mm)
        references = [
            ndimage.label(label >= 0.5, np.ones((3, 3, 3)))[0]
            for label in crop.labels.cpu().numpy()
        ]
        fields = [Image(values - logits[0], grid) for values in logits[1:]]
        for component in find_components(fields, task):
            structure, mask = component.structure_index, component.mask
            min_volume_cc = task.get_clean_up(task.structures[structure]).min_volume_cc
            if crop.is_annotated[structure] and mask.volume_cc >= min_volume_cc:
                overlapped = references[structure][grid.locate_crop(mask.grid)][mask.voxels]
                reference_count = np.isin(references[structure], overlapped[overlapped > 0]).sum()
                dice = 2 * np.count_nonzero(overlapped) / (len(overlapped) + reference_count)
                points.append((component.probability, float(dice)))
    return points


def fit_calibration(points: list[CalibrationPoint]) -> Calibration | None:
    """Fit a logistic regression to `points`. Return None if there are fewer than 50."""
    if len(points) < _MIN_POINTS:
        return None
    probabilities, dices = np.transpose(points)
    odds = logit(probabilities.clip(1e-4, 1 - 1e-4))

    def compute_cross_entropy(coefficients: np.ndarray) -> float:
        log_odds = coefficients[0] * odds + coefficients[1]
        return float(np.mean(np.logaddexp(0, log_odds) - dices * log_odds))

    slope, intercept = minimize(
        compute_cross_entropy, np.array([1.0, 0]), bounds=[(0.05, 10), (-30, 30)]
    ).x
    return Calibration(slope=round(slope, 3), intercept=round(intercept, 3))
