"""Training takes its label from a DICOM export by the rule that scoring uses."""

import io

import numpy as np
import pydicom

from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.datasets.selection import CaseSelection
from tests.support import scans

IMAGE = scans.make_noise_image()
SLICE_RANGES = {
    "suffix": {"GTVp^AI": (1, 4), "GTVp_6000": (2, 5)},
    "typed": {"GTVp^AI": (1, 4), "Herd": (2, 5)},
    "two": {"GTV1": (1, 4), "GTV2": (7, 9), "GTVn": (10, 11)},
    "ambiguous": {"GTVp^AI": (1, 4), "GTV_DrA": (2, 5), "GTV_DrB": (2, 6)},
}


def write_case(directory, patient_id, slice_ranges):
    slices, rois = scans.set_attributes(ct_slices(IMAGE), PatientID=patient_id), []
    for name, slice_range in slice_ranges.items():
        voxels = np.zeros(IMAGE.grid.shape_zyx, bool)
        voxels[slice(*slice_range), 2:6, 3:8] = True
        rois.append(Roi(name, Mask(voxels, IMAGE.grid)))
    content = encode_rtstruct(scans.read_series_from_files(slices), rois, scans.MODEL)
    dataset = pydicom.dcmread(io.BytesIO(content))
    dataset.Manufacturer, dataset.ApprovalStatus = "TPS", "APPROVED"
    scans.write_directory([*slices, dataset], directory / patient_id)


def test_label_is_the_clinicians_gtv_and_an_ambiguous_case_is_left_out(tmp_path):
    for patient_id, slice_ranges in SLICE_RANGES.items():
        write_case(tmp_path, patient_id, slice_ranges)

    def list_rois(**options):
        entries = discover_cases(CaseSelection(tmp_path, "CT", **options)).entries
        return {entry.patient: entry.rois for entry in entries}

    assert list_rois() == {"suffix": ("GTVp_6000",), "typed": ("Herd",), "two": ("GTV1", "GTV2")}
    ((name, reason),) = discover_cases(CaseSelection(tmp_path, "CT")).excluded
    assert (name.split()[0], "GTV_DrA or GTV_DrB" in reason) == ("ambiguous", True)
    assert list_rois(rois=("GTVp*",)) == {"suffix": ("GTVp_6000",), "typed": ("Herd",)}
    assert list_rois(ignored=("GTV*",))["two"] == ("GTV1",)
