"""Commissioning records: their contents, their comparison and their files."""

import base64
import math
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

import jinja2
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from oncontour_core.config_files import read_text
from oncontour_core.errors import UnusableInput
from oncontour_core.files import write_atomically
from oncontour_core.report import ModelIdentity
from oncontour_core.validation import format_validation_error

_DICE_TOLERANCE = 0.02
_VOLUME_TOLERANCE_FRACTION = 0.03
_CENTRE_TOLERANCE_MM = 1

_ACCEPTED_FILE = "accepted.json"
_EXIT_FAILED, _EXIT_CHANGED = 1, 3

_ALIASED_FIELDS = ConfigDict(serialize_by_alias=True)


class Check(BaseModel):
    """One row of the record: a value, and what it had to be."""

    model_config = _ALIASED_FIELDS

    name: str
    expected: str
    actual: str = Field(alias="found")
    passed: bool


class PhantomResult(BaseModel):
    """The checks and measurements of the phantom in one patient position."""

    position: str
    job_id: str
    rtstruct_sha256: str
    checks: list[Check]
    volume_cc: float = 0
    centre_mm: tuple[float, float, float] = (0, 0, 0)
    dice: float = 0


class Tolerances(BaseModel):
    """Limits for each of the clinic's cases, and `min_mean_dice` for all. None is no limit."""

    min_dice: float
    min_mean_dice: float | None = None
    max_hd95_mm: float | None = None
    max_false_lesions: int = 0


class CommissioningRecord(BaseModel):
    """The contents of `record.json` and `accepted.json`."""

    model_config = _ALIASED_FIELDS

    created_at: datetime = Field(alias="made_at")
    machine: str
    route: str | None
    versions: dict[str, str]
    model: ModelIdentity
    phantoms: list[PhantomResult]
    cases: dict[str, float | None]
    """The Dice of each of the clinic's cases and structures, or None without a tumour."""
    tolerances: Tolerances | None = None
    case_checks: list[Check] = []
    exclusions: list[tuple[str, str]] = Field(default=[], alias="left_out")
    """The name and the reason of each of the clinic's cases that has no score."""

    @property
    def failures(self) -> list[str]:
        """A description of each failed check."""
        groups = [(f"{phantom.position}, ", phantom.checks) for phantom in self.phantoms]
        return [
            f"{prefix}{check.name}: {check.actual}, expected {check.expected}"
            for prefix, checks in (*groups, ("", self.case_checks))
            for check in checks
            if not check.passed
        ]


def read_record(path: Path) -> CommissioningRecord:
    """Return the record at `path`. Raises `UnusableInput` if it is unreadable or invalid."""
    try:
        return CommissioningRecord.model_validate_json(read_text(path))
    except ValidationError as error:
        raise UnusableInput(
            f"{path} is no record: {format_validation_error(error)}", code="invalid_record"
        ) from error


def describe_changes(previous: CommissioningRecord, current: CommissioningRecord) -> Iterator[str]:
    """Yield a sentence for each change of route, model, tolerances, cases or contours.

    A different software version alone is no change.
    """
    if previous.route != current.route:
        old_route, new_route = (record.route or "temporary" for record in (previous, current))
        yield f"The route was {old_route}, and is {new_route}."
    for key, old in previous.model:
        if (new := getattr(current.model, key)) != old:
            yield f"The model's {key} was {old}, and is {new}."
    previous_phantoms = {phantom.position: phantom for phantom in previous.phantoms}
    for phantom in current.phantoms:
        if previous_phantom := previous_phantoms.get(phantom.position):
            yield from (
                f"{phantom.position}: {change}"
                for change in _describe_phantom_changes(previous_phantom, phantom)
            )
    if previous.tolerances and current.tolerances:
        for key, old in previous.tolerances:
            if (new := getattr(current.tolerances, key)) != old:
                yield f"The tolerance {key} was {old}, and is {new}."
    if previous.cases.keys() != current.cases.keys():
        yield f"The clinic's cases differ: {len(previous.cases)} then, {len(current.cases)} now."
    for case in sorted(previous.cases.keys() & current.cases.keys()):
        old, new = previous.cases[case] or 0, current.cases[case] or 0
        if abs(new - old) > _DICE_TOLERANCE:
            yield f"{case}: Dice was {old:.3f}, and is {new:.3f}."


def _describe_phantom_changes(previous: PhantomResult, current: PhantomResult) -> Iterator[str]:
    if (
        abs(current.volume_cc - previous.volume_cc)
        > _VOLUME_TOLERANCE_FRACTION * previous.volume_cc
    ):
        yield f"the volume was {previous.volume_cc:.2f} cc, and is {current.volume_cc:.2f} cc."
    if (distance_mm := math.dist(previous.centre_mm, current.centre_mm)) > _CENTRE_TOLERANCE_MM:
        yield f"the centre has moved by {distance_mm:.1f} mm."
    if abs(current.dice - previous.dice) > _DICE_TOLERANCE:
        yield f"Dice was {previous.dice:.3f}, and is {current.dice:.3f}."


def read_accepted_record(records_directory: Path) -> CommissioningRecord | None:
    """Return the record that later runs are compared with, or None if there is none yet."""
    return (
        read_record(records_directory / _ACCEPTED_FILE)
        if (records_directory / _ACCEPTED_FILE).exists()
        else None
    )


def save_record(
    record: CommissioningRecord,
    previous: CommissioningRecord | None,
    run_directory: Path,
    print_line: Callable[[str], None],
    *,
    accept: bool,
) -> int:
    """Write `record` as JSON and HTML, print its failures and changes, and return the exit code.

    A record that passes becomes the accepted one if `accept` is set or `previous` is None. The exit
    code is 1 for a failed check, 3 for a change that is not accepted, and otherwise 0.
    """
    changes = list(describe_changes(previous, record)) if previous else []
    content = record.model_dump_json(indent=2).encode()
    (run_directory / "record.json").write_bytes(content)
    (run_directory / "record.html").write_text(
        _render_html(record, previous, changes, run_directory), encoding="utf-8"
    )
    for line in (
        *(f"Failed: {text}" for text in record.failures),
        *(f"Changed: {text}" for text in changes),
    ):
        print_line(line)
    print_line(f"Record: {run_directory / 'record.html'}")
    if record.failures:
        return _EXIT_FAILED
    if accept or previous is None:
        write_atomically(run_directory.with_name(_ACCEPTED_FILE), content)
        print_line(f"Later runs are compared with {run_directory.with_name(_ACCEPTED_FILE)}.")
        return 0
    if changes:
        print_line("If these changes are intended, run again with --accept.")
        return _EXIT_CHANGED
    print_line("Nothing has changed.")
    return 0


def _render_html(
    record: CommissioningRecord,
    previous: CommissioningRecord | None,
    changes: list[str],
    run_directory: Path,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    previews = {
        path.stem: base64.b64encode(path.read_bytes()).decode()
        for path in run_directory.glob("*.png")
    }
    return environment.get_template("record.html.jinja").render(
        record=record, previous=previous, changes=changes, previews=previews
    )
