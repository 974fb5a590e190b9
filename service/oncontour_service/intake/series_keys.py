"""What tells one series from another: patient, study and series together, never a UID alone."""

import hashlib
from dataclasses import astuple, dataclass
from typing import Self

from pydicom.dataset import Dataset

from oncontour_core.imaging.dicom.identity import read_common_identity

_KEYWORDS = (
    "PatientID",
    "IssuerOfPatientID",
    "PatientName",
    "PatientBirthDate",
    "StudyInstanceUID",
)


@dataclass(frozen=True, repr=False)
class SeriesOwner:
    """The patient and the study that an image names, undecoded. An omitted value is empty."""

    patient_id: bytes = b""
    issuer: bytes = b""
    patient_name: bytes = b""
    birth_date: bytes = b""
    study_instance_uid: bytes = b""

    @classmethod
    def from_header(cls, header: Dataset) -> Self:
        """Read the values from an image's `header`."""
        values = read_common_identity([header]).values
        return cls(*(values[keyword].strip(b" ^=") for keyword in _KEYWORDS))

    def compute_key(self, series_instance_uid: str) -> str:
        """Return a hash of patient, study and series.

        Name and birth date count only without an ID, so that a corrected name is the same patient.
        """
        patient = (self.patient_name, self.birth_date) if not self.patient_id else (b"", b"")
        values = (self.patient_id, self.issuer, *patient, self.study_instance_uid)
        text = " ".join([*(value.hex() for value in values), series_instance_uid])
        return hashlib.sha256(text.encode()).hexdigest()

    def is_compatible(self, other: Self) -> bool:
        """Return whether the two agree on every value that both state."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return all(first == second for first, second in pairs if first and second)

    def merge(self, other: Self) -> Self:
        """Return this owner with its omitted values taken from `other`."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return type(self)(*(first or second for first, second in pairs))
