"""Synthetic scans, and helpers that write and read their files."""

import copy
import io
import zipfile
from functools import cache

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

from oncontour_core.imaging.dicom.encoding import encode_file, make_dataset
from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.series import read_series
from oncontour_core.imaging.dicom.sources import SourceFile, open_sources
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.phantom.thorax import scan_thorax, scanner_grid
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_core.report import ModelIdentity

MODEL = ModelIdentity(
    name="test", version="1", sha256="ab" * 32, runtime="none", device="cpu", precision="f32"
)
COARSE_GRID_OPTIONS = {"shape_zyx": (54, 104, 140), "spacing_zyx_mm": (5.0, 2.5, 2.5)}


def make_noise_image(grid=None, *, slice_count=12):
    """Return seeded random voxels, so that any error in slice or axis order is detectable."""
    grid = grid or Grid.axial((slice_count, 34, 40), (31, -120, -407), (3, 1.1, 0.8))
    return Image(np.random.default_rng(1).integers(-1000, 1500, grid.shape_zyx, np.int16), grid)


def make_slices_at_depths(depths_mm):
    """Return a small axial grid with a slice at each z of `depths_mm`."""
    origins = np.array([(-20, -100, depth) for depth in depths_mm], float)
    return Grid.from_slices(origins, np.array([0, 1.1, 0]), np.array([0.8, 0, 0]), (8, 10))


@cache
def make_coarse_thorax(*, lesion=True):
    """Return the thorax phantom on a coarse grid. It is cached: do not modify it."""
    return scan_thorax(scanner_grid(**COARSE_GRID_OPTIONS), lesion=lesion)


def make_thorax_slices(*, lesion=True, **tags):
    """Return the coarse thorax as a new CT series, with the attributes `tags`."""
    return set_attributes(ct_slices(make_coarse_thorax(lesion=lesion)), **tags)


def set_attributes(slices, **tags):
    """Set `tags` on each data set in place, and return `slices`. None removes an attribute."""
    for dataset in slices:
        for keyword, value in tags.items():
            if value is not None:
                setattr(dataset, keyword, value)
            elif keyword in dataset:
                delattr(dataset, keyword)
    return slices


def make_sibling_instance(dataset, **tags):
    """Return a copy of `dataset` with a new SOP Instance UID and the attributes `tags`."""
    return set_attributes([copy.deepcopy(dataset)], SOPInstanceUID=uid.generate_uid(), **tags)[0]


def make_asymmetric_mask(grid):
    """An L with a hole that holds an island, and a lone voxel."""
    voxels = np.zeros(grid.shape_zyx, bool)
    voxels[2:7, 4:22, 5:20] = True
    voxels[2:4, 17:22, 20:33] = True
    voxels[4:6, 8:17, 8:16] = False
    voxels[5, 11:13, 11:14] = True
    voxels[8, 27, 3] = True
    return Mask(voxels, grid)


def name_files(files):
    """Return file contents by name, from a list or dict of data sets or bytes."""
    items = files if isinstance(files, dict) else {f"{n:03}.dcm": f for n, f in enumerate(files)}
    return {name: encode_file(f) if isinstance(f, Dataset) else f for name, f in items.items()}


def encode_zip(files, method=zipfile.ZIP_DEFLATED):
    """Return a zip of `files`, named by `name_files`."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method, compresslevel=1) as archive:
        for name, data in name_files(files).items():
            archive.writestr(name, data)
    return content.getvalue()


def write_directory(files, directory):
    """Write `files`, named by `name_files`, into `directory`, and return it."""
    for name, data in name_files(files).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def read_series_from_files(files, **options):
    """Return the series in `files`, read from memory. `options` go to `read_series`."""
    return read_series(
        [
            SourceFile(name, lambda data=data: io.BytesIO(data), lambda data=data: data)
            for name, data in name_files(files).items()
        ],
        **options,
    )


def load_scan(path, **options):
    """Return the series at `path` and its image."""
    with open_sources(path) as sources:
        series = read_series(sources, **options)
        return series, read_pixels(series)


def assert_same_image(actual, expected):
    """Assert equal voxels, on grids that agree within 0.001 mm."""
    assert actual.grid.is_close_to(expected.grid, tolerance_mm=1e-3)
    np.testing.assert_array_equal(actual.voxels, expected.voxels)


def make_enhanced_ct(slices):
    """The slices as one Enhanced CT image."""
    first = slices[0]
    per_frame_keywords = (
        "ImagePositionPatient ImageOrientationPatient PixelSpacing RescaleSlope RescaleIntercept"
    )
    image = make_sibling_instance(first, **dict.fromkeys(per_frame_keywords.split()))
    image.SOPClassUID = uid.EnhancedCTImageStorage
    image.NumberOfFrames = len(slices)
    image.PixelData = b"".join(dataset.PixelData for dataset in slices)
    image.SharedFunctionalGroupsSequence = [
        make_dataset(
            PlaneOrientationSequence=[
                make_dataset(ImageOrientationPatient=first.ImageOrientationPatient)
            ],
            PixelMeasuresSequence=[make_dataset(PixelSpacing=first.PixelSpacing)],
            PixelValueTransformationSequence=[
                make_dataset(RescaleSlope=1, RescaleIntercept=first.RescaleIntercept)
            ],
        )
    ]
    image.PerFrameFunctionalGroupsSequence = [
        make_dataset(
            PlanePositionSequence=[make_dataset(ImagePositionPatient=dataset.ImagePositionPatient)]
        )
        for dataset in slices
    ]
    return image


def make_hint_structure_set(slices, points_mm):
    """Return a structure set whose `AI_HINT` has a POINT contour at each of `points_mm`."""
    dataset = pydicom.dcmread(
        io.BytesIO(encode_rtstruct(read_series_from_files(slices), [Roi("AI_HINT", None)], MODEL))
    )
    dataset.Manufacturer = "A planning system"
    dataset.ROIContourSequence[0].ContourSequence = [
        make_dataset(ContourGeometricType="POINT", NumberOfContourPoints=1, ContourData=list(point))
        for point in points_mm
    ]
    return dataset
