"""How a result names the series that it was drawn on, and the result that it supersedes."""

import hashlib
import unicodedata
from dataclasses import dataclass
from typing import Self

from pydicom.dataset import Dataset

from oncontour_core.imaging.dicom.frames import get_optional_float
from oncontour_core.imaging.dicom.series import Series

_MAX_LABEL_LENGTH = 16  # VR SH
_MAX_TITLE_LENGTH = 64  # VR LO
_ELLIPSIS = "..."


@dataclass(frozen=True)
class Predecessor:
    """An earlier structure set that oncontour wrote."""

    sop_instance_uid: str
    label: str


@dataclass(frozen=True)
class Revision:
    """A result's position among those of its series."""

    number: int = 1
    supersedes: bool = False
    predecessor: Predecessor | None = None
    """The superseded file, if the earlier job wrote one."""

    def describe(self) -> str:
        """Return the sentences that tell a planner what to delete, or an empty string."""
        if not self.supersedes:
            return ""
        reference = ""
        if self.predecessor:
            reference = f'"{self.predecessor.label}" (UID {self.predecessor.sop_instance_uid}) and '
        return f"Supersedes {reference}any earlier oncontour result on this series. Delete them."


FIRST_REVISION = Revision()


@dataclass(frozen=True)
class Lineage:
    """What a job's pipeline needs to know of the earlier jobs on its series."""

    revision: Revision
    is_provisional: bool = False
    earlier_length_mm: float = 0
    """From first to last slice, in the longest scan that an earlier job had."""

    def get_revision(self, *, has_contour: bool) -> Revision:
        """Return the revision to write, which for a provisional job depends on `has_contour`."""
        if self.is_provisional and not has_contour:
            return Revision(self.revision.number)
        return self.revision


NO_LINEAGE = Lineage(FIRST_REVISION)


@dataclass(frozen=True, repr=False)
class SourceSeries:
    """The image series of a result. All text that it formats is printable ASCII."""

    series_instance_uid: str
    number: int | None
    description: str

    @classmethod
    def from_header(cls, header: Dataset) -> Self:
        """Read the series' attributes from the `header` of any of its images."""
        number = get_optional_float([header], "SeriesNumber")
        return cls(
            str(header.SeriesInstanceUID),
            None if number is None else int(number),
            str(header.get("SeriesDescription") or ""),
        )

    @classmethod
    def from_series(cls, series: Series) -> Self:
        """Return the attributes of a series that has been read."""
        number = get_optional_float([series.frames[0].file.header], "SeriesNumber")
        return cls(
            series.series_instance_uid, None if number is None else int(number), series.description
        )

    def format_label(self, revision_number: int = 1) -> str:
        """Return a Structure Set Label such as `AI S3 9f2c v2`.

        The hexadecimal digits, a hash of the series UID, distinguish series with equal numbers.
        """
        digest = hashlib.sha256(self.series_instance_uid.encode()).hexdigest()[:4]
        version = f"v{revision_number}" if revision_number > 1 else ""
        number = "" if self.number is None else f"S{self.number}"
        label = " ".join(filter(None, ("AI", number, digest, version)))
        if len(label) > _MAX_LABEL_LENGTH:
            label = f"{number} {digest} {version}".strip()[-_MAX_LABEL_LENGTH:]
        return label

    def format_title(self, revision_number: int = 1) -> str:
        """Return the label and the series description, in 64 characters.

        A long description loses its middle, since the phases of a 4DCT differ at the end.
        """
        title = f"{self.format_label(revision_number)}, not reviewed"
        description = to_ascii(self.description).strip()
        if len(description) > (max_length := _MAX_TITLE_LENGTH - len(title) - len(": ")):
            half = (max_length - len(_ELLIPSIS)) // 2
            description = description[:half] + _ELLIPSIS + description[-half:]
        return f"{title}: {description}" if description else title

    def describe(self) -> str:
        """Return a sentence with the series' number, description and UID."""
        description = to_ascii(self.description).strip()[:_MAX_TITLE_LENGTH]
        number = "" if self.number is None else f" {self.number}"
        quoted = f' "{description}"' if description else ""
        return f"Source series{number}{quoted}, UID {self.series_instance_uid}."


def to_ascii(text: str) -> str:
    """Return `text` in the characters that every character set holds, with `?` for any other."""
    return "".join(
        character if " " <= character <= "}" and character != "\\" else "?"
        for character in unicodedata.normalize("NFKD", text)
        if not unicodedata.combining(character)
    )
