"""Series of any length, made from the slices of a real one."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

from tests.support.environment import SHARED_DATA


def make_long_scan(slice_count: int) -> Iterator[Dataset]:
    """Yield LUNG1-001 as a new series, with slices repeated or omitted to give `slice_count`."""
    with zipfile.ZipFile(SHARED_DATA / "lung-check/LUNG1-001.zip") as archive:
        names = [name for name in archive.namelist() if name.startswith("CT/")]
        slices = [pydicom.dcmread(io.BytesIO(archive.read(name))) for name in names]
    slices.sort(key=lambda dataset: dataset.ImagePositionPatient[2])
    x, y, _ = slices[0].ImagePositionPatient
    spacing_mm = round(max(3 * len(slices) / slice_count, 0.3), 2)
    series_instance_uid = uid.generate_uid()
    for number, index in enumerate(
        np.linspace(0, len(slices) - 1, slice_count).round().astype(int)
    ):
        dataset = slices[index]
        dataset.SeriesInstanceUID = series_instance_uid
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
        dataset.ImagePositionPatient = [x, y, round(number * spacing_mm, 2)]
        dataset.InstanceNumber, dataset.SliceThickness = number + 1, spacing_mm
        yield dataset


def write_long_scan_directory(directory: Path, slice_count: int) -> Path:
    """Write a new series of `make_long_scan` to `directory`, and return that."""
    directory.mkdir(exist_ok=True)
    for number, dataset in enumerate(make_long_scan(slice_count)):
        dataset.save_as(directory / f"{number}.dcm")
    return directory
