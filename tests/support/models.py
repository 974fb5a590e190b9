"""Tasks and labelled directories made in code."""

import numpy as np
import SimpleITK as sitk

from oncontour_core.imaging.phantom.thorax import lesion_mask
from oncontour_models.bundles.manifest import ModelMetadata
from tests.support import scans

SMALL_LUNG_OVERRIDES = [
    "task.spacing_zyx_mm=[5.0, 5.0, 5.0]",
    "task.window_zyx=[16, 64, 80]",
    "task.scout_zyx=[16, 48, 80]",
    "schedule.calibration_crops=5",
    "schedule.crop_zyx=[16, 32, 32]",
    "schedule.steps=40",
    "schedule.validations=2",
    "mix.plastic=0",
    "data.validation_share=0.4",
]
"""Changes to `lung-ct-compact`."""


def make_model_metadata(**task):
    """Return a lung model with `task` overridden. The defaults use only keys of 0.1.0."""
    defaults = {
        "modality": "CT",
        "site": "lung",
        "spacing_zyx_mm": (3, 2, 2),
        "window_zyx": (32, 256, 256),
        "channels": [{"low": -1000, "high": 600}, {"low": -160, "high": 240}],
        "structures": ["GTVp"],
        "clean_up": {"threshold": 0.3, "min_volume_cc": 0.5, "min_confidence": 0.8},
        "validity": {
            "pixel_spacing_mm": {"low": 0.3, "high": 2.6},
            "slice_step_mm": {"low": 0.3, "high": 6.5},
        },
    }
    return ModelMetadata(name="test", version="1", licence="none", task=defaults | task)


def make_two_input_model(**task):
    """Return a model of GTVp and GTVn that reads the CT series "Native" and "Contrast"."""
    channels = [{"low": 0, "high": 1000}]
    contrast = {"name": "contrast", "modality": "CT", "series": "Contrast", "channels": channels}
    defaults = {
        "site": "neck",
        "series": "Native",
        "channels": channels,
        "additional_inputs": [contrast],
        "structures": ["GTVp", "GTVn"],
    }
    return make_model_metadata(**defaults | task)


def write_nifti(path, voxels, grid):
    """Write `voxels` on `grid` with SimpleITK, which is independent of the reader under test."""
    image = sitk.GetImageFromArray(voxels.astype(np.int16))
    spacing = np.linalg.norm(grid.steps_zyx_mm, axis=1)
    image.SetSpacing(spacing[::-1])
    image.SetOrigin(grid.origins_mm[0])
    image.SetDirection((grid.steps_zyx_mm / spacing[:, None])[::-1].T.ravel())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def write_thorax_cases(directory):
    """Write seven labelled NIfTI cases of the thorax phantom into `directory`, and return it."""
    with_lesion, without_lesion = scans.make_coarse_thorax(), scans.make_coarse_thorax(lesion=False)
    label, whole_scan = lesion_mask(with_lesion.grid).voxels, np.s_[:, :, :]
    cases = {
        **dict.fromkeys(("A_1", "A_2", "B", "C"), (with_lesion, label, whole_scan)),
        "normal": (without_lesion, np.zeros_like(label), whole_scan),
        "slab": (with_lesion, label, np.s_[30:37, :, :]),
        "close-up": (with_lesion, label, np.s_[26:42, 40:75, 22:58]),
    }
    for name, (scan, mask, box) in cases.items():
        for kind, voxels in (("images", scan.voxels), ("labels", mask)):
            write_nifti(directory / kind / f"{name}.nii.gz", voxels[box], scan.grid.crop(box))
    return directory
