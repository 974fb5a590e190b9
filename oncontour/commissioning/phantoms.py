"""Sends a phantom through the service, and checks the RTSTRUCT that it returns."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

from pydicom.dataset import Dataset

from oncontour.commissioning.record import Check, PhantomResult
from oncontour.commissioning.targets import Target
from oncontour_core.errors import OncontourError
from oncontour_core.imaging.dicom.series import read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.geometry import Image, Mask
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.phantom import thorax
from oncontour_core.imaging.phantom.writing import ct_slices, write_zip
from oncontour_core.imaging.preview import encode_preview
from oncontour_core.imaging.structures.labels import read_structure_set_summary
from oncontour_core.imaging.structures.reading import read_rois
from oncontour_core.imaging.structures.roi import union
from oncontour_core.jobs.records import DeliveryStatus
from oncontour_core.report import ModelIdentity

POSITIONS: tuple[thorax.Position, ...] = ("HFS", "FFS", "HFP", "FFP")

_NOT_SENT = "not sent: the service runs on other settings"
_MIN_DICE = 0.75
_MAX_CENTRE_ERROR_MM = 3
_MAX_VOLUME_ERROR_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class SentPhantom:
    """A phantom scan, and the DICOM instances in which it was sent."""

    position: thorax.Position
    scan: Image
    slices: list[Dataset]


def send_phantom(target: Target, position: thorax.Position, description: str) -> SentPhantom:
    """Send a new thorax phantom in the patient `position`, with the series `description`."""
    grid = thorax.scanner_grid(position, shape_zyx=(90, 168, 200), spacing_zyx_mm=(3, 1.6, 1.8))
    scan = thorax.scan_thorax(grid)
    slices = ct_slices(scan, position)
    for dataset in slices:
        dataset.SeriesDescription, dataset.StudyDescription = (
            description,
            f"Commissioning, {position}",
        )
    target.send_slices(slices)
    return SentPhantom(position, scan, slices)


def evaluate_phantom(
    target: Target, sent: SentPhantom, run_directory: Path
) -> tuple[PhantomResult, ModelIdentity]:
    """Wait for the phantom's result, and return its checks and the model that contoured it.

    Writes the scan, its RTSTRUCT and a preview to `run_directory`. Raises `OncontourError` if the
    job was refused or failed.
    """
    position, scan, slices = sent.position, sent.scan, sent.slices
    job, rtstruct = target.wait_for_result(slices)
    if job.model is None:
        raise OncontourError(
            f"The {position} phantom ended as {job.status}. {job.message}",
            code="phantom_not_contoured",
        )
    (run_directory / f"{position}-rtstruct.dcm").write_bytes(rtstruct)
    with open_sources(write_zip(slices, run_directory / f"{position}-scan.zip")) as sources:
        series = read_series(sources)
    rois, summary = read_rois(rtstruct, series), read_structure_set_summary(rtstruct)
    (run_directory / f"{position}.png").write_bytes(encode_preview(scan, rois))

    prediction, reference = union(rois, series.grid), thorax.lesion_mask(series.grid)
    delivery_states = {
        delivery.ae_title: delivery.error or delivery.status for delivery in job.deliveries
    }
    checks = [
        _check_equal("Patient ID", slices[0].PatientID, summary.patient_id),
        _check_equal("Series", series.series_instance_uid, " ".join(summary.series_instance_uids)),
        _check_equal("Lesions", "1", str(sum(roi.mask is not None for roi in rois))),
        *(
            _check_equal(
                f"Sent to {ae_title}",
                DeliveryStatus.DELIVERED,
                delivery_states.get(ae_title, _NOT_SENT),
            )
            for ae_title in dict.fromkeys([*target.destinations, *delivery_states])
        ),
    ]
    sha256 = hashlib.sha256(rtstruct).hexdigest()
    phantom = PhantomResult(position=position, job_id=job.id, rtstruct_sha256=sha256, checks=checks)
    if prediction.voxels.any():
        x, y, z = prediction.centre_mm.tolist()
        phantom.centre_mm, phantom.volume_cc = (x, y, z), prediction.volume_cc
        phantom.dice = compute_dice(prediction, reference)
        phantom.checks += check_contour(prediction, reference)
    return phantom, job.model


def check_contour(prediction: Mask, reference: Mask) -> list[Check]:
    """Compare the side, centre, volume and Dice of `prediction` with the phantom's lesion."""
    centre, dice = prediction.centre_mm, compute_dice(prediction, reference)
    centre_error_mm = math.dist(centre, reference.centre_mm)
    return [
        _check_equal("Side", "right", "right" if centre[0] < thorax.CENTRE_MM[0] else "left"),
        Check(
            name="Centre",
            expected=f"within {_MAX_CENTRE_ERROR_MM} mm",
            found=f"{centre_error_mm:.1f} mm off",
            passed=centre_error_mm <= _MAX_CENTRE_ERROR_MM,
        ),
        Check(
            name="Volume",
            expected=f"{reference.volume_cc:.1f} cc, within {_MAX_VOLUME_ERROR_FRACTION:.0%}",
            found=f"{prediction.volume_cc:.1f} cc",
            passed=abs(prediction.volume_cc / reference.volume_cc - 1)
            <= _MAX_VOLUME_ERROR_FRACTION,
        ),
        Check(
            name="Dice",
            expected=f"{_MIN_DICE} or more",
            found=f"{dice:.3f}",
            passed=dice >= _MIN_DICE,
        ),
    ]


def _check_equal(name: str, expected: str, actual: str) -> Check:
    return Check(name=name, expected=expected, found=actual, passed=actual == expected)
