"""A simulated user, who knows the label and corrects the largest error at each turn."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

from oncontour_core.imaging.geometry import Floats, Mask, compute_bounding_box
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.prompts import OutlinePrompt, PointPrompt, Prompt
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_models.datasets.entries import LabelledScan
from oncontour_models.evaluation.scores import remove_ignored_voxels
from oncontour_models.inference.correction import correct_lesion
from oncontour_models.inference.postprocessing import Finding, measure_overlap_cc
from oncontour_models.inference.preprocessing import NormalisedScan
from oncontour_models.inference.segmenter import Segmenter


@dataclass(frozen=True)
class CorrectionOptions:
    """How many corrections to simulate, and with which kind of prompt."""

    count: int
    prompt: Literal["point", "slice"]


def simulate_corrections(
    case: LabelledScan, lesions: list[Finding], segmenter: Segmenter, corrections: CorrectionOptions
) -> tuple[float, ...]:
    """Return the Dice after each correction of `lesions`; nothing for an empty label.

    False lesions are deleted before the first. A `point` lies deepest inside the errors. A `slice`
    is the label's outline on the slice with the most wrong voxels.
    """
    label, scan = case.label, NormalisedScan.from_scan(case.scan, segmenter.task)
    if not label.voxels.any():
        return ()
    true_lesions = [
        Roi("", lesion.mask) for lesion in lesions if measure_overlap_cc(lesion.mask, label)
    ]
    automatic = union(true_lesions, label.grid)
    current, dices = remove_ignored_voxels(automatic, case), []
    prompts: list[Prompt] = []
    for _ in range(corrections.count):
        if (current.voxels != label.voxels).any():
            prompts.append(_PROMPT_CHOOSERS[corrections.prompt](current, label))
            corrected = correct_lesion(segmenter.refiner, scan, automatic, prompts)
            current = remove_ignored_voxels(corrected, case)
        dices.append(compute_dice(current, label))
    return tuple(dices)


def find_deepest_point(mask: Mask) -> tuple[Floats, float]:
    """Return the position farthest inside a mask that is not empty, and its depth, in mm."""
    cropped = mask.crop(compute_bounding_box(mask.voxels))
    depths = np.asarray(
        ndimage.distance_transform_edt(np.pad(cropped.voxels, 1), cropped.grid.spacing_zyx_mm)
    )
    index = np.array(np.unravel_index(depths.argmax(), depths.shape)) - 1
    return cropped.grid.index_to_patient(index), float(depths.max())


def _choose_point(prediction: Mask, label: Mask) -> Prompt:
    errors = {True: label.voxels & ~prediction.voxels, False: prediction.voxels & ~label.voxels}
    deepest = {
        include: find_deepest_point(Mask(voxels, label.grid))
        for include, voxels in errors.items()
        if voxels.any()
    }
    include = max(deepest, key=lambda key: deepest[key][1])
    return PointPrompt.from_array(deepest[include][0], include=include)


def _choose_slice(prediction: Mask, label: Mask) -> Prompt:
    z = int(np.count_nonzero(prediction.voxels != label.voxels, axis=(1, 2)).argmax())
    return OutlinePrompt.from_mask(label.crop(np.s_[z : z + 1, :, :]))


_PROMPT_CHOOSERS = {"point": _choose_point, "slice": _choose_slice}
