"""Tiny scans, each with its own patient and lesion position, and a model for them."""

import hashlib
import io
import itertools
from dataclasses import dataclass, field

import numpy as np
import onnx.parser
import pydicom

from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_models.bundles.manifest import Manifest
from tests.support import models, scans

MODEL = "bright-spot"
SHAPE_ZYX = (10, 32, 32)
SPACING_ZYX_MM = (3, 2, 2)
CENTRE_MM = (31, -120, -407)

_THRESHOLD_MODEL_TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
threshold (float[n, 1, z, y, x] window) => (float[n, 2, z, y, x] logits)
<float half = {0.5}, float gain = {40}> {
    above = Sub(window, half)
    lesion = Mul(above, gain)
    background = Neg(lesion)
    logits = Concat<axis = 1>(background, lesion)
}
"""


def install_model(models_dir):
    """Write the bundle `MODEL`, which segments every voxel above 200 HU."""
    weights = onnx.parser.parse_model(_THRESHOLD_MODEL_TEXT).SerializeToString()
    metadata = models.make_model_metadata(
        site="phantom",
        spacing_zyx_mm=SPACING_ZYX_MM,
        window_zyx=SHAPE_ZYX,
        channels=[{"low": 0, "high": 400}],
    )
    files = {"model.onnx": hashlib.sha256(weights).hexdigest()}
    manifest = Manifest(**dict(metadata), format=1, files=files)
    (directory := models_dir / MODEL).mkdir(parents=True)
    (directory / "model.onnx").write_bytes(weights)
    (directory / "manifest.json").write_text(manifest.model_dump_json())


@dataclass(eq=False)
class Patient:
    id: str
    slices: list
    lesion_mm: np.ndarray
    protocol: str = "c-store"
    abandoned: bool = False
    """Its only transfer was interrupted."""
    acknowledged: bool = False
    job_id: str | None = None
    """From an HTTP response."""
    responses: list = field(default_factory=list)
    """Structure sets from HTTP responses."""


def generate_patients(rng):
    """Yield patients on one grid, so that only the lesion's position identifies the pixels."""
    positions_zyx = list(itertools.product(range(2, 8), range(6, 26), range(6, 26)))
    rng.shuffle(positions_zyx)
    grid = Grid.axial(SHAPE_ZYX, CENTRE_MM, SPACING_ZYX_MM)
    for index, (z, y, x) in enumerate(positions_zyx):
        voxels = np.zeros(SHAPE_ZYX, np.int16)
        voxels[z - 1 : z + 2, y - 2 : y + 3, x - 2 : x + 3] = 400
        name = f"P-{index:04}"
        slices = scans.set_attributes(
            ct_slices(Image(voxels, grid)), PatientID=name, PatientName=name
        )
        corner_mm = np.array(slices[z].ImagePositionPatient, float)
        yield Patient(name, slices, corner_mm + np.multiply((x, y, 0), SPACING_ZYX_MM[::-1]))


def make_approval(patient):
    """Return an approved structure set with the patient's true lesion."""
    series = scans.read_series_from_files(patient.slices)
    lesion = Mask(np.array([dataset.pixel_array > 1224 for dataset in patient.slices]), series.grid)
    content = encode_rtstruct(series, [Roi("GTV", lesion)], scans.MODEL)
    dataset = pydicom.dcmread(io.BytesIO(content))
    return scans.set_attributes([dataset], Manufacturer="TPS", ApprovalStatus="APPROVED")[0]
