"""A job's patient and series for the worklist, read from headers and independent of a result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.files import IMAGE_CLASSES, read_header, translate_parse_errors
from oncontour_core.imaging.dicom.identity import PatientStudyAttributes, read_common_identity
from oncontour_core.imaging.dicom.sources import SourceFile, open_sources
from oncontour_core.limits import Limits

_MAX_FILES_READ = 16
_MAX_TEXT_LENGTH = 128
_MAX_SEARCH_TEXT_LENGTH = 500  # PostgreSQL indexes no more than about 2,700 bytes


@dataclass(frozen=True, repr=False)
class SeriesSummary:
    """The header values that the worklist shows and searches."""

    patient_id: str
    patient_name: str
    description: str
    frame_of_reference_uid: str

    @staticmethod
    def from_identity(identity: PatientStudyAttributes, description: str) -> "SeriesSummary":
        """Return the sanitised values of `identity` and the series' `description`."""
        texts = (
            identity.get_text("PatientID").strip(),
            identity.get_text("PatientName"),
            description,
        )
        return SeriesSummary(*map(sanitise_text, (*texts, identity.get_uid("FrameOfReferenceUID"))))

    def to_columns(self) -> dict[str, str]:
        """Return the values of the `jobs` columns, by key."""
        search_text = f"{self.patient_id} {self.patient_name} {self.description}".casefold()
        return asdict(self) | {"search_text": search_text[:_MAX_SEARCH_TEXT_LENGTH]}


def sanitise_text(text: str) -> str:
    """Return `text` truncated, without the NULs and lone surrogates that databases reject."""
    return text.replace("\0", "")[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()


def read_series_summary(scan_path: Path, limits: Limits) -> SeriesSummary | None:
    """Read a sample of the images. Return None if they are unreadable or of several patients."""
    try:
        with open_sources(scan_path, limits) as sources:
            summaries = _read_summaries(sources[:: len(sources) // _MAX_FILES_READ + 1])
    except UnusableInput:
        return None
    return (
        summaries[0]
        if len({(summary.patient_id, summary.patient_name) for summary in summaries}) == 1
        else None
    )


def _read_summaries(sources: Sequence[SourceFile]) -> list[SeriesSummary]:
    summaries = []
    for source in sources:
        with suppress(UnusableInput), translate_parse_errors(source.name):
            if (file := read_header(source)) and file.sop_class in IMAGE_CLASSES:
                identity = read_common_identity([file.header])
                summaries.append(
                    SeriesSummary.from_identity(
                        identity, str(file.header.get("SeriesDescription") or "")
                    )
                )
    return summaries
