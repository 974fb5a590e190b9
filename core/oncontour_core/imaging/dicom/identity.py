"""Patient and study attributes, kept byte for byte so that a result is filed with its images."""

from collections import Counter
from dataclasses import dataclass

from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.parser import get_tag, is_usable_uid

_ALWAYS_WRITTEN = (  # types 1 and 2 of the Patient, General Study and Frame of Reference modules
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "ReferringPhysicianName",
    "StudyID",
    "AccessionNumber",
    "FrameOfReferenceUID",
    "PositionReferenceIndicator",
)
_WRITTEN_IF_PRESENT = ("SpecificCharacterSet", "IssuerOfPatientID", "StudyDescription")
_IDENTIFYING_KEYWORDS = {
    "PatientID": "patient (ID)",
    "IssuerOfPatientID": "patient (issuer of the ID)",
    "PatientName": "patient (name)",
    "PatientBirthDate": "patient (birth date)",
    "StudyInstanceUID": "study",
    "FrameOfReferenceUID": "frame of reference",
}
IDENTITY_KEYWORDS = _ALWAYS_WRITTEN + _WRITTEN_IF_PRESENT


@dataclass(frozen=True)
class PatientStudyAttributes:
    """Undecoded values by keyword. Decoding would garble a name in a misstated character set."""

    values: dict[str, bytes]

    def __repr__(self) -> str:
        return "PatientStudyAttributes(...)"

    def get_uid(self, keyword: str) -> str:
        """Return the value of `keyword` as ASCII, or "" if the images have none."""
        return self.values[keyword].decode("ascii", "replace")

    def get_text(self, keyword: str) -> str:
        """Return the value of `keyword` for display, decoded by Specific Character Set."""
        encodings = convert_encodings(self.get_uid("SpecificCharacterSet").split("\\"))
        return decode_bytes(self.values[keyword], encodings, {ord("^"), ord("=")})

    def check_complete(self) -> None:
        """Raise `UnusableInput` (`missing_uid`) without a study or frame of reference UID."""
        for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
            if not is_usable_uid(self.get_uid(keyword)):
                raise UnusableInput(
                    f"The images name no {_IDENTIFYING_KEYWORDS[keyword]} ({keyword} is empty or "
                    "garbled), so a contour could not be tied to them. Export them with their UIDs "
                    "intact.",
                    code="missing_uid",
                )

    def find_mismatch(self, other: "PatientStudyAttributes") -> str | None:
        """Return the first identifying keyword for which both have values that differ, or None.

        The order is the patient's ID, issuer, name and birth date, study, frame of reference.
        """
        for keyword in _IDENTIFYING_KEYWORDS:
            values = self.values[keyword], other.values[keyword]
            if len({_normalise_value(keyword, value) for value in values if value}) > 1:
                return keyword
        return None

    def write_to(self, dataset: Dataset) -> None:
        """Add the attributes to `dataset`, with their original bytes."""
        for keyword, value in self.values.items():
            if value or keyword in _ALWAYS_WRITTEN:
                vr = dictionary_VR(keyword)
                content = value if vr in ("PN", "LO", "SH") else value.decode("latin-1")
                dataset.add(DataElement(keyword, vr, content, validation_mode=0))


def read_common_identity(headers: list[Dataset]) -> PatientStudyAttributes:
    """Return the most common value of each attribute in `headers`, ignoring empty ones.

    Raises `UnusableInput` (`identity_mismatch`) if the patient, study or frame of reference
    differs.
    """
    values = {}
    for keyword in IDENTITY_KEYWORDS:
        tag = get_tag(keyword)
        value_counts = Counter(value for header in headers if (value := get_raw_value(header, tag)))
        if (
            keyword in _IDENTIFYING_KEYWORDS
            and len({_normalise_value(keyword, value) for value in value_counts}) > 1
        ):
            raise UnusableInput(
                f"The images of the series disagree on the {_IDENTIFYING_KEYWORDS[keyword]}. "
                "Export the series again, on its own.",
                code="identity_mismatch",
            )
        value = value_counts.most_common(1)[0][0] if value_counts else b""
        values[keyword] = value.lstrip() if keyword.endswith("UID") else value
    return PatientStudyAttributes(values)


def _normalise_value(keyword: str, value: bytes) -> bytes:
    """Remove differences that never distinguish patients: padding, and case in an ASCII name."""
    value = value.strip(b" ^=")
    is_ascii_name = keyword == "PatientName" and value.isascii() and b"\x1b" not in value
    return value.upper() if is_ascii_name else value


def get_raw_value(header: Dataset, tag: int) -> bytes:
    """Return the undecoded value without its padding; empty if absent.

    Only the character set has been decoded so far, by pydicom itself; nothing else may be.
    """
    element = header.get_item(tag, keep_deferred=True)
    if element is None or not element.value:
        return b""
    if isinstance(element.value, bytes):
        return element.value.rstrip(b" \0")
    terms = element.value if isinstance(element.value, MultiValue | list) else [element.value]
    return "\\".join(map(str, terms)).encode("ascii", "replace")
