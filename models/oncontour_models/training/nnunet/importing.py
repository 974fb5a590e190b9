"""An nnU-Net model as a bundle, which exists only if it repeats nnU-Net's own prediction."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from oncontour_core.errors import UnusableInput
from oncontour_core.files import create_directory_atomically
from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.series import read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.nifti import read_nifti
from oncontour_core.imaging.resampling import resample_mask
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_core.validation import format_validation_error
from oncontour_models.bundles.bundle import CARD_FILE, Bundle
from oncontour_models.bundles.card import render_card_header
from oncontour_models.bundles.manifest import ModelMetadata, Task
from oncontour_models.inference.preprocessing import preprocess_scan, scale_to_channel
from oncontour_models.inference.runtime import RuntimeSettings
from oncontour_models.inference.scan_statistics import Statistics, compute_ranges
from oncontour_models.inference.segmenter import Segmenter
from oncontour_models.networks.planar import PlanarWrapper
from oncontour_models.networks.wrappers import Ensemble, NetworkAdapter
from oncontour_models.training.export import export_bundle
from oncontour_models.training.nnunet.orientation import (
    check_orientation,
    get_network_axes,
    reorder_as_scanner,
)
from oncontour_models.training.nnunet.trained_model import TrainedModel

MIN_DICE = 0.99

_MAX_Z_SCORE = 128  # wide enough to clip nothing


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """What nnU-Net's files do not say, from the options of `oncontour models import`."""

    labels: list[str]
    """Each `LABEL=ROI`, where the label is a number or a name of `dataset.json`."""
    site: str
    modality: str | None
    licence: str
    mirrors: bool
    training_scans: tuple[Path, ...] = ()
    """NIfTI files of the training set, whose headers show how it was stored."""
    dicom: Path | None = None
    """The reference scan as a DICOM export, on which the bundle is then proved."""


def import_model(
    trained: TrainedModel,
    options: ImportOptions,
    reference: Path,
    prediction: Path,
    output_directory: Path,
) -> dict[str, float]:
    """Write the bundle, and return each structure's Dice against nnU-Net's `prediction`.

    The comparison is in patient space, on the reference as a scanner would deliver it.
    Raises `UnusableInput` if the bundle disagrees, or the patient's orientation is in doubt.
    """
    structures = _parse_labels(trained, options.labels)
    scan, nnunet_prediction = read_nifti(reference), read_nifti(prediction)
    if not scan.grid.has_same_voxels(nnunet_prediction.grid):
        raise UnusableInput(
            "The prediction is not on the reference scan's grid.", code="grid_mismatch"
        )
    if absent := [
        name for name, value in structures.items() if value not in nnunet_prediction.voxels
    ]:
        raise UnusableInput(
            f"nnU-Net drew no {', '.join(absent)} on the reference, which proves nothing. "
            "Choose another scan.",
            code="empty_prediction",
        )
    try:
        task = build_task(trained, options, list(structures), scan.grid)
        model = ModelMetadata.model_validate(
            {
                "name": output_directory.name.lower(),
                "version": "1",
                "licence": options.licence,
                "task": task,
            }
        )
    except ValidationError as error:
        raise UnusableInput(
            format_validation_error(error), code="invalid_import_options"
        ) from error
    evidence = check_orientation(
        trained, scan.grid, options.training_scans, mirrors=options.mirrors
    )
    served = _read_dicom(options.dicom, scan.grid) if options.dicom else reorder_as_scanner(scan)
    prepared = preprocess_scan(scan, model.task)
    model = _record_training_ranges(model, prepared.statistics)
    with create_directory_atomically(output_directory) as staging_directory:
        network = build_network(trained, model.task, list(structures.values()))
        bundle = export_bundle(
            network, model, _extract_example_window(prepared.image, model.task), staging_directory
        )
        dices = _verify_bundle(
            bundle,
            served,
            {
                name: resample_mask(
                    Mask(nnunet_prediction.voxels == value, nnunet_prediction.grid), served.grid
                )
                for name, value in structures.items()
            },
        )
        rows = {
            "Network": f"nnU-Net v2, {len(trained.folds)} folds, patches of {trained.patch}",
            "Labels": ", ".join(f"{value} is {name}" for name, value in structures.items()),
            "Proof": f"Dice {min(dices.values()):.4f} or more against nnU-Net on one scan"
            + (", read from DICOM" if options.dicom else ""),
            "Orientation": evidence,
        }
        note = "Its data and accuracy are its authors' to state. Evaluate it before use."
        (staging_directory / CARD_FILE).write_text(
            "\n".join([*render_card_header(bundle, rows), "", note, ""]), "utf-8"
        )
    return dices


def _record_training_ranges(model: ModelMetadata, statistics: Statistics) -> ModelMetadata:
    """The reference is the only scan at hand, so it stands for the training cases."""
    ranges = compute_ranges([statistics])
    validity = model.task.validity.model_copy(update={"training_ranges": ranges})
    return model.model_copy(update={"task": model.task.model_copy(update={"validity": validity})})


def _read_dicom(path: Path, reference: Grid) -> Image:
    with open_sources(path) as sources:
        series = read_series(sources)
        if not series.grid.has_same_voxels(reference):
            raise UnusableInput(
                "The reference's voxels do not lie where those of --dicom do. It is another scan, "
                "or its header misstates its position or orientation.",
                code="grid_mismatch",
            )
        return read_pixels(series)


def _parse_labels(trained: TrainedModel, labels_option: list[str]) -> dict[str, int]:
    known = {
        key: value for name, value in trained.labels.items() if value for key in (name, str(value))
    }
    pairs = [text.rpartition("=")[::2] for text in labels_option]
    structures = {
        name.strip(): known[label.strip()] for label, name in pairs if label.strip() in known
    }
    if len(set(structures.values())) < len(pairs):
        labels = ", ".join(f"{value} ({name})" for name, value in trained.labels.items() if value)
        raise UnusableInput(
            f"Give each --label once, such as 1=GTVp. The model has {labels}.",
            code="invalid_label_option",
        )
    return structures


def build_task(
    trained: TrainedModel, options: ImportOptions, structures: list[str], reference: Grid
) -> dict[str, Any]:
    """Return the manifest's `task` table, unvalidated.

    Raises `UnusableInput` if the normalisation is unsupported or the modality is unknown.
    """
    is_ct = trained.normalisation == "CTNormalization"
    if not is_ct and trained.normalisation != "ZScoreNormalization":
        raise UnusableInput(
            f"{trained.normalisation} cannot be imported, only CT's and the z-score.",
            code="unsupported_nnunet_model",
        )
    if not is_ct and not options.modality:
        raise UnusableInput(
            f"The channel is called {trained.channel!r}. Say which it is with --modality.",
            code="modality_required",
        )
    missing_axis_count, known = 3 - len(trained.patch), trained.intensities
    low, high = (
        (known["percentile_00_5"], known["percentile_99_5"])
        if is_ct
        else (-_MAX_Z_SCORE, _MAX_Z_SCORE)
    )
    spacing, axes = (
        [1.0] * missing_axis_count + trained.spacing,
        get_network_axes(trained, reference),
    )
    pixel, step = sorted(reference.spacing_zyx_mm[1:])[0], reference.spacing_zyx_mm[0]
    return {
        "modality": (options.modality or "CT").upper(),
        "site": options.site,
        "spacing_zyx_mm": spacing,
        "window_zyx": [1] * missing_axis_count + trained.patch,
        "z_score": "none" if is_ct else "non-zero" if trained.masked else "volume",
        "channels": [{"low": low, "high": high}],
        "structures": structures,
        "mirrors": [axis + missing_axis_count for axis in trained.mirror_axes if options.mirrors],
        "nnunet": {
            "axes": axes,
            "padding": known["mean"] if is_ct else 0,
            "unnamed_classes": len(trained.labels) - 1 - len(structures),
        },
        "clean_up": {"threshold": 0.5, "min_volume_cc": 0, "min_confidence": 0},
        "validity": {
            "pixel_spacing_mm": {
                "low": 0.1,
                "high": round(2.5 * max(pixel, min(trained.spacing)), 1),
            },
            "slice_step_mm": {"low": 0.1, "high": round(2.5 * max(step, *trained.spacing), 1)},
            **({"planes": [reference.plane]} if missing_axis_count else {}),
        },
    }


def build_network(trained: TrainedModel, task: Task, label_values: list[int]) -> NetworkAdapter:
    """Return the ensemble of the folds, with the classes `label_values` after the background."""
    members = [PlanarWrapper(network) if task.is_planar else network for network in trained.folds]
    mean, deviation = 0.0, 1.0
    if task.z_score == "none":
        mean, deviation = trained.intensities["mean"], max(trained.intensities["std"], 1e-8)
    (channel,) = task.channels
    scale, offset = (channel.high - channel.low) / deviation, (channel.low - mean) / deviation
    order = list(dict.fromkeys([0, *label_values, *range(task.class_count)]))
    return NetworkAdapter(Ensemble(members), scale=scale, offset=offset, order=order)


def _extract_example_window(prepared: Image, task: Task) -> np.ndarray:
    voxels = prepared.voxels
    sides = zip(voxels.shape, task.window_zyx, strict=True)
    middle = np.ix_(*((np.arange(size) + (n - size) // 2).clip(0, n - 1) for n, size in sides))
    return np.asarray(scale_to_channel(voxels[middle], task.channels[0])[None, None])


def _verify_bundle(
    bundle: Bundle, scan: Image, expected_masks: dict[str, Mask]
) -> dict[str, float]:
    """Through the served steps, but for the rule that drops what is far from any lung."""
    segmenter = Segmenter.load(bundle, RuntimeSettings(precision="f32"))
    generic_model = bundle.manifest.model_copy(
        update={"task": segmenter.task.model_copy(update={"site": "any"})}
    )
    lesions = (
        replace(segmenter, model=generic_model).segment_scan(scan, validate_input=False).lesions
    )
    dices = {
        name: compute_dice(
            union(
                [Roi(name, lesion.mask) for lesion in lesions if lesion.structure == name],
                scan.grid,
            ),
            mask,
        )
        for name, mask in expected_masks.items()
    }
    if (min_dice := min(dices.values())) < MIN_DICE:
        raise UnusableInput(
            f"The bundle agrees with the prediction at a Dice of only {min_dice:.3f}, and "
            f"{MIN_DICE} is needed. Predict with the same folds, checkpoint and mirrors, the "
            "default step, and no post-processing. Check that both headers state the true "
            "orientation.",
            code="prediction_mismatch",
        )
    return dices
