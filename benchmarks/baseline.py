"""The usual open pipeline, with our weights: SimpleITK, MONAI's sliding window and rt-utils."""

import tempfile
import zipfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from monai.inferers import sliding_window_inference
from rt_utils import RTStructBuilder

from oncontour_core.imaging.geometry import compute_bounding_box
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.inference.engines.torchscript import read_network
from oncontour_models.inference.preprocessing import scale_to_channel
from oncontour_models.training.recipe import Recipe


def read_dicom_directory(directory: Path) -> sitk.Image:
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory))


def unzip_images(scan: Path, directory: str) -> Path:
    with zipfile.ZipFile(scan) as archive:
        archive.extractall(
            directory, [name for name in archive.namelist() if name.startswith("CT/")]
        )
    return Path(directory, "CT")


class Baseline:
    """The baseline pipeline.

    With `tuned` it uses bf16 and channels last, crops to the body, and overlaps patches by 25 %.
    Otherwise it uses f32 on the whole scan, with an overlap of 50 %.
    """

    def __init__(self, bundle: Bundle, recipe: Recipe, *, tuned: bool, device: str) -> None:
        self._task, self._tuned, self._device = bundle.manifest.task, tuned, device
        self._network = recipe.build_network().eval()
        self._network.load_state_dict(read_network(bundle).state_dict())
        self._layout = torch.channels_last_3d if tuned else torch.contiguous_format
        self._network.to(device, memory_format=self._layout)

    def warm_up(self) -> None:
        self._segment(np.zeros(self._task.window_zyx, np.int16))

    def contour_scan(self, scan: Path) -> bytes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = unzip_images(scan, temporary_directory)
            image = read_dicom_directory(directory)
            spacing = self._task.spacing_zyx_mm[::-1]
            size = np.round(np.multiply(image.GetSize(), image.GetSpacing()) / spacing)
            geometry = (image.GetOrigin(), spacing, image.GetDirection())
            coarse = sitk.Resample(
                image,
                size.astype(int).tolist(),
                sitk.Transform(),
                sitk.sitkLinear,
                *geometry,
                -1024,
            )
            prediction = sitk.GetImageFromArray(self._segment(sitk.GetArrayFromImage(coarse)))
            prediction.CopyInformation(coarse)
            resampled = sitk.Resample(prediction, image, sitk.Transform(), sitk.sitkNearestNeighbor)
            structures = RTStructBuilder.create_new(str(directory))
            structures.add_roi(
                np.moveaxis(sitk.GetArrayViewFromImage(resampled), 0, -1) > 0, name="GTV"
            )
            with redirect_stdout(None):
                structures.save(f"{temporary_directory}/out.dcm")
            return Path(temporary_directory, "out.dcm").read_bytes()

    def _segment(self, hu: np.ndarray) -> np.ndarray:
        box = compute_bounding_box(hu > -500) if self._tuned else np.s_[:, :, :]
        voxels = torch.from_numpy(hu[box]).to(self._device).float()
        channels = torch.stack(
            [scale_to_channel(voxels, channel) for channel in self._task.channels]
        )
        with (
            torch.inference_mode(),
            torch.autocast(self._device, torch.bfloat16, enabled=self._tuned),
        ):
            logits = sliding_window_inference(
                channels[None],
                self._task.window_zyx,
                1,
                lambda window: self._network(window.contiguous(memory_format=self._layout)),
                overlap=0.25 if self._tuned else 0.5,
                mode="gaussian",
            )[0]
        mask = np.zeros(hu.shape, np.uint8)
        mask[box] = (logits[1] > logits[0]).cpu().numpy()
        return mask
