"""Structure sets as a planning system would send them."""

import io

import numpy as np
import pydicom
from pydicom import uid

from oncontour_core.imaging.dicom.encoding import make_dataset
from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.phantom.thorax import lesion_mask
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from tests.support import scans


def make_approved_rtstruct(slices, name="GTV-1", *, shift_columns=0, **tags):
    """Return the phantom's lesion as the ROI `name`, shifted by `shift_columns`, and an organ."""
    series = scans.read_series_from_files(slices)
    lesion = lesion_mask(series.grid).voxels
    rois = [
        Roi(roi_name, Mask(np.roll(lesion, shift, axis=2), series.grid))
        for roi_name, shift in (("Heart", 40), (name, shift_columns))
    ]
    dataset = pydicom.dcmread(io.BytesIO(encode_rtstruct(series, rois, scans.MODEL)))
    return scans.set_attributes(
        [dataset], **{"Manufacturer": "TPS", "ApprovalStatus": "APPROVED"} | tags
    )[0]


def make_hint_rtstruct(slices, point_mm, **tags):
    """Return an unapproved structure set with an organ, and `AI_HINT` at `point_mm`."""
    dataset = make_approved_rtstruct(slices, "AI_HINT", ApprovalStatus="UNAPPROVED", **tags)
    dataset.ROIContourSequence[1].ContourSequence = [
        make_dataset(
            ContourGeometricType="POINT", NumberOfContourPoints=1, ContourData=list(point_mm)
        )
    ]
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.save_as(file := io.BytesIO())
    return pydicom.dcmread(io.BytesIO(file.getvalue()))
