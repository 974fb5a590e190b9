"""An image as the DICOM CT series that a scanner would have written."""

import zipfile
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from oncontour_core.imaging.dicom.encoding import (
    MANUFACTURER,
    encode_file,
    format_decimals,
    make_dataset,
)
from oncontour_core.imaging.geometry import AIR_HU, Floats, Image
from oncontour_core.imaging.phantom.thorax import Position


def ct_slices(image: Image, position: Position = "HFS") -> list[Dataset]:
    """Return `image`, in HU, as a new CT series of the phantom patient in a new study."""
    grid = image.grid
    spacing_y, spacing_x = grid.spacing_zyx_mm[1:]
    now = datetime.now().astimezone()
    series_attributes = {
        "SOPClassUID": uid.CTImageStorage,
        "PatientName": "PHANTOM^THORAX",
        "PatientID": "ONCONTOUR-PHANTOM",
        "PatientBirthDate": "",
        "PatientSex": "O",
        "StudyInstanceUID": uid.generate_uid(prefix=None),
        "StudyDate": now.strftime("%Y%m%d"),
        "StudyTime": now.strftime("%H%M%S"),
        "StudyID": "1",
        "AccessionNumber": "",
        "ReferringPhysicianName": "",
        "Modality": "CT",
        "SeriesInstanceUID": uid.generate_uid(prefix=None),
        "SeriesNumber": 1,
        "SeriesDescription": "Thorax phantom",
        "BodyPartExamined": "CHEST",
        "PatientPosition": position,
        "FrameOfReferenceUID": uid.generate_uid(prefix=None),
        "PositionReferenceIndicator": "",
        "Manufacturer": MANUFACTURER,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "KVP": 120,
        "AcquisitionNumber": 1,
        "ImageOrientationPatient": _format_rounded(
            np.r_[grid.step_x_mm / spacing_x, grid.step_y_mm / spacing_y]
        ),
        "PixelSpacing": _format_rounded(grid.spacing_zyx_mm[1:]),
        "RescaleSlope": 1,
        "RescaleIntercept": AIR_HU,
    }
    slices = []
    for z, hu in enumerate(image.voxels):
        dataset = make_dataset(**series_attributes)
        dataset.file_meta = FileMetaDataset()
        dataset.SOPInstanceUID = uid.generate_uid(prefix=None)
        dataset.InstanceNumber = z + 1
        dataset.ImagePositionPatient = _format_rounded(grid.origins_mm[z])
        dataset.SliceThickness = _format_rounded(grid.thicknesses_mm[z : z + 1])
        stored = (hu - AIR_HU).astype(np.uint16)
        dataset.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        slices.append(dataset)
    return slices


def write_zip(slices: Iterable[Dataset], path: Path, *, method: int = zipfile.ZIP_DEFLATED) -> Path:
    """Write `slices` to a zip at `path` with the compression `method`, and return `path`."""
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for index, dataset in enumerate(slices):
            archive.writestr(f"CT/{index:04}.dcm", encode_file(dataset))
    return path


def _format_rounded(numbers: Floats) -> list[str]:
    return format_decimals(*np.round(numbers, 8) + 0.0)  # the addition turns -0.0 into 0.0
