"""Has nnU-Net itself train the two tiny models in this directory, and predict one scan with each.

make .venv/nnunet && PYTHONPATH=.venv/nnunet .venv/bin/python -m tests.models.nnunet.make_fixtures

The scans are generated, and stored with their axes in an unusual order and direction, so that an
import that ignores either fails.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch

HERE = Path(__file__).parent
MODELS = {"3d_fullres": "CT", "2d": "T1"}


def scan(channel, seed):
    """Two blobs in a lopsided body, on thick slices along the file's second axis."""
    rng = np.random.default_rng(seed)
    spacing = np.array([rng.uniform(1.7, 2.6), 8.0 if seed % 2 else 7.0, 0])
    spacing[2] = spacing[0]
    shape = np.round(np.array([130, 110, 100]) / spacing).astype(int)
    points = np.moveaxis(np.indices(shape), 0, -1) * spacing - (65, 55, 50)
    body = np.linalg.norm(points / (58, 200, 42), axis=-1) < 1
    values = np.where(body, 40 + points[..., 0], -900 if channel == "CT" else 0).astype(float)
    labels = np.zeros(shape, np.uint8)
    for label, side, brighter in ((1, -1, 260), (2, 1, 480)):
        centre = (side * rng.uniform(24, 30), *rng.uniform(-12, 12, 2))
        blob = np.linalg.norm((points - centre) / rng.uniform(14, 21, 3), axis=-1) < 1
        labels[blob], values[blob] = label, brighter
    values += body * (rng.normal(0, 25, shape) + 200 * (channel != "CT"))
    affine = np.eye(4)
    affine[:3, :3] = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]) * spacing
    return [
        nibabel.Nifti1Image(array, affine) for array in (values.round().astype(np.int16), labels)
    ]


def make(number, configuration, channel, work):
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.run.run_training import get_trainer_from_args

    name = f"Dataset{number:03}_Blobs"
    raw = work / "raw" / name
    for seed in range(6):
        for file, path in zip(
            scan(channel, seed), ("imagesTr/c{}_0000", "labelsTr/c{}"), strict=True
        ):
            (raw / path).parent.mkdir(parents=True, exist_ok=True)
            file.to_filename(raw / f"{path.format(seed)}.nii.gz")
    description = {
        "channel_names": {"0": channel},
        "labels": {"background": 0, "tumour": 1, "node": 2},
        "numTraining": 6,
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    os.environ["nnUNet_n_proc_DA"] = "1"  # noqa: SIM112
    planning.extract_fingerprints([number], num_processes=1)
    planning.plan_experiments([number])
    path = work / "preprocessed" / name / "nnUNetPlans.json"
    plans = json.loads(path.read_text())
    parent = plans["configurations"][configuration]
    options = parent["architecture"]["arch_kwargs"]
    for key in ("kernel_sizes", "strides", "n_conv_per_stage"):
        options[key] = options[key][:3]
    options |= {"n_stages": 3, "features_per_stage": [4, 8, 8], "n_conv_per_stage_decoder": [1, 1]}
    patch = [8, 32, 32] if configuration == "3d_fullres" else [32, 64]
    plans["configurations"]["tiny"] = {
        "inherits_from": configuration,
        "patch_size": patch,
        "batch_size": 4,
    }
    path.write_text(json.dumps(plans, indent=1))
    planning.preprocess([number], configurations=[configuration], num_processes=[1])

    out, cpu = HERE / configuration, torch.device("cpu")
    shutil.rmtree(out, ignore_errors=True)
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    for fold in (0, 1):
        trainer = get_trainer_from_args(str(number), "tiny", fold, device=cpu)
        trainer.num_epochs, trainer.num_iterations_per_epoch = 5, 100
        trainer.num_val_iterations_per_epoch = 1
        trainer.run_training()
        (out / f"fold_{fold}").mkdir(parents=True)
        shutil.copy(Path(trainer.output_folder, "checkpoint_final.pth"), out / f"fold_{fold}")
    for file in ("plans.json", "dataset.json"):
        shutil.copy(Path(trainer.output_folder_base, file), out)
    predictor = nnUNetPredictor(device=cpu)
    predictor.initialize_from_trained_model_folder(str(out), (0, 1))
    scan(channel, 8)[0].to_filename(out / "reference.nii.gz")
    predictor.predict_from_files_sequential(
        [[str(out / "reference.nii.gz")]], [str(work / "prediction")]
    )
    shutil.move(work / "prediction.nii.gz", out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for kind in ("raw", "preprocessed", "results"):
            os.environ[f"nnUNet_{kind}"] = f"{directory}/{kind}"
        for number, model in enumerate(MODELS.items(), start=1):
            make(number, *model, Path(directory))
