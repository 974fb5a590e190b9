"""An imported nnU-Net against `nnUNetv2_predict`, both from a cold start, on one chest.

python -m benchmarks.nnunet

`make bench` installs nnU-Net for it. The network is nnU-Net's usual 3D one with untrained weights,
at a spacing coarse enough to time on a CPU. Neither side mirrors.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet

from benchmarks.baseline import read_dicom_directory, unzip_images
from oncontour_core.imaging.nifti import read_nifti
from oncontour_models.bundles.manifest import ModelMetadata
from oncontour_models.training.export import export_bundle
from oncontour_models.training.nnunet import importing
from oncontour_models.training.nnunet.trained_model import read_trained_model
from tests.support.environment import ONCONTOUR_COMMAND, ROOT, SHARED_DATA, run_program

TINY_MODEL_DIRECTORY = ROOT / "tests/models/nnunet/3d_fullres"
SCAN = SHARED_DATA / "lung-check/LUNG1-003.zip"
PREDICT_SCRIPT = (
    "from nnunetv2.inference.predict_from_raw_data import predict_entry_point_modelfolder as p; p()"
)
ARCHITECTURE = {
    "n_stages": 5,
    "features_per_stage": [32, 64, 128, 256, 320],
    "kernel_sizes": [[3, 3, 3]] * 5,
    "strides": [[1, 1, 1], *[[2, 2, 2]] * 4],
    "n_conv_per_stage": [2] * 5,
    "n_conv_per_stage_decoder": [2] * 4,
}


def write_model(directory: Path) -> None:
    (directory / "fold_0").mkdir(parents=True)
    plans = json.loads((TINY_MODEL_DIRECTORY / "plans.json").read_text())
    plans |= {"transpose_forward": [0, 1, 2], "transpose_backward": [0, 1, 2]}
    plans["configurations"]["tiny"] |= {"patch_size": [64, 112, 112], "spacing": [4.0, 3.0, 3.0]}
    plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"] |= ARCHITECTURE
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_bytes((TINY_MODEL_DIRECTORY / "dataset.json").read_bytes())
    layers = {
        "conv_op": torch.nn.Conv3d,
        "norm_op": torch.nn.InstanceNorm3d,
        "nonlin": torch.nn.LeakyReLU,
    }
    network = PlainConvUNet(
        1, num_classes=3, conv_bias=True, norm_op_kwargs={"affine": True}, **ARCHITECTURE, **layers
    )
    network.decoder.seg_layers[-1].bias.data[0] = 20  # it draws nothing
    state = {
        "network_weights": network.state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "tiny"},
    }
    torch.save(state, directory / "fold_0/checkpoint_final.pth")


def write_bundle(model: Path, reference: Path, bundle_directory: Path) -> None:
    """Export without the import's check against nnU-Net, which needs a non-empty prediction."""
    trained = read_trained_model(model, [], "checkpoint_final.pth")
    import_options = importing.ImportOptions(
        labels=[], site="any", modality=None, licence="", mirrors=False
    )
    task = importing.build_task(
        trained, import_options, ["GTVp", "GTVn"], read_nifti(reference).grid
    )
    metadata = ModelMetadata(name="timed", version="1", licence="", task=task)
    bundle_directory.mkdir()
    example = np.random.default_rng(0).random((1, 1, *metadata.task.window_zyx), np.float32)
    export_bundle(
        importing.build_network(trained, metadata.task, [1, 2]), metadata, example, bundle_directory
    )


def time_command(*command: object) -> float:
    started = time.perf_counter()
    run_program(*command)
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (reference := directory / "in/scan_0000.nii.gz").parent.mkdir()
        sitk.WriteImage(read_dicom_directory(unzip_images(SCAN, name)), reference)
        write_model(directory / "model")
        write_bundle(directory / "model", reference, directory / "bundle")
        oncontour_seconds = time_command(
            ONCONTOUR_COMMAND,
            "segment",
            SCAN,
            "-o",
            directory / "rs.dcm",
            "--model",
            directory / "bundle",
        )
        options = [
            "-i",
            reference.parent,
            "-o",
            directory / "out",
            "-m",
            directory / "model",
            "-f",
            0,
        ]
        options += ["--disable_tta", "-device", "cpu", "-npp", 1, "-nps", 1]
        nnunet_seconds = time_command([sys.executable, "-c", PREDICT_SCRIPT], *options)
        print(
            f"oncontour {oncontour_seconds:.1f} s, nnUNetv2_predict {nnunet_seconds:.1f} s "
            f"({nnunet_seconds / oncontour_seconds:.1f}×)"
        )


if __name__ == "__main__":
    main()
