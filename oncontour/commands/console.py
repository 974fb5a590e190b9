"""Console output of the commands: results, progress, errors and exit codes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from oncontour_core.errors import OncontourError, UnusableInput

if TYPE_CHECKING:
    from oncontour_core.report import Report
    from oncontour_models.datasets.entries import CaseInventory
    from oncontour_models.evaluation.scores import Score
    from oncontour_models.training.loop import TrainingProgress


stdout_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_PROGRESS_LINES_PER_FOLD = 50
_PREPROCESSING_PROGRESS_LINES = 10


def escape_control_characters(text: object) -> str:
    """Replace control characters with `?`, so that input cannot inject terminal sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(text))


def print_line(line: object) -> None:
    """Print `line` to stdout, with its control characters replaced."""
    stdout_console.print(escape_control_characters(line))


def print_status(line: object) -> None:
    """Print `line` to stderr, with its control characters replaced."""
    stderr_console.print(escape_control_characters(line))


def set_quiet(is_quiet: bool) -> None:
    """Suppress or restore all output but errors."""
    stdout_console.quiet = stderr_console.quiet = is_quiet


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Turn an `ImportError` in the block into an error that names the extra `name`."""
    try:
        yield
    except ImportError as error:
        raise OncontourError(
            f"This command needs the `{name}` extra: {error}.", code="missing_extra"
        ) from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an expected error with no traceback. Exit 2 for refused input, and otherwise 1."""
    try:
        yield
    except (OncontourError, OSError) as error:
        is_refusal = isinstance(error, UnusableInput)
        stderr_console.quiet = False
        stderr_console.print(
            escape_control_characters(f"{'Refused' if is_refusal else 'Failed'}: {error}"),
            style="red",
        )
        raise typer.Exit(2 if is_refusal else 1) from None


def create_progress_bar() -> Progress:
    """Return a transient progress bar on stderr, which is disabled outside a terminal."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    return Progress(
        *columns, console=stderr_console, transient=True, disable=not stderr_console.is_terminal
    )


def print_report(report: "Report") -> None:
    """Print the scan, a table of its structures, the QA verdict and the model."""
    if scan := report.scan:
        size = " x ".join(map(str, scan.shape_zyx))
        print_line(f"{scan.patient_name} ({scan.patient_id}), {scan.modality}, {size}")
        if scan.set_aside:
            kinds = ", ".join(f"{kind} ({count})" for kind, count in scan.set_aside.items())
            stdout_console.print(f"Set aside: {kinds}")
    table = Table(
        "ROI", "Side", "cc", "Longest, mm", "Centre, mm", "Confidence", box=None, pad_edge=False
    )
    for structure in report.structures:
        centre = ", ".join(f"{mm:.0f}" for mm in structure.centre_mm)
        sizes = (f"{structure.volume_cc:.1f}", f"{structure.longest_diameter_mm:.0f}")
        table.add_row(structure.name, structure.side, *sizes, centre, f"{structure.confidence:.2f}")
    stdout_console.print(
        table if report.structures else "No lesion was found. That does not rule one out."
    )
    if qa := report.qa:
        dropped = f"; clean-up dropped {len(qa.dropped)} more" if qa.dropped else ""
        stdout_console.print(
            f"QA: {qa.verdict}{dropped}", style="yellow" if qa.reasons else "green"
        )
        for reason in qa.reasons:
            stdout_console.print(f"  {reason.message}")
    if model := report.model:
        stdout_console.print(
            f"{model.name} {model.version} ({model.sha256[:12]}), {model.runtime} "
            f"{model.precision}, {report.timing['total']:.1f} s"
        )


def print_scores(
    scores: list["Score"],
    *,
    is_validation: bool = False,
    exclusions: Sequence[tuple[str, str]] = (),
) -> None:
    """Print each structure's mean Dice over patients, and the (case, reason) `exclusions`."""
    from oncontour_models.evaluation.scores import (
        average_by_patient,
        group_by_structure,
        list_correction_columns,
    )
    from oncontour_models.evaluation.statistics import summarise_sample

    groups = {
        f"{structure}: " if structure else "": group
        for structure, group in group_by_structure(scores).items()
    }
    subset = " left out" if is_validation else ""
    omitted = f"; {len(exclusions)} more left out" if exclusions else ""
    for prefix, group in groups.items():
        if values := list(average_by_patient(group, "dice").values()):
            summary = summarise_sample(values)
            print_line(f"{prefix}Mean Dice on {len(values)} patients{subset}: {summary}{omitted}")
    print_exclusions(exclusions)
    for prefix, group in groups.items():
        for column, title in list_correction_columns(group).items():
            values = list(average_by_patient(group, column).values())
            print_line(f"{prefix}{title}: {summarise_sample(values)}")


def print_exclusions(exclusions: Sequence[tuple[str, str]]) -> None:
    """Print one line for each reason among the (case, reason) pairs, with all its cases."""
    cases_by_reason = defaultdict(list)
    for case, reason in exclusions:
        cases_by_reason[reason].append(case)
    for reason, cases in cases_by_reason.items():
        print_line(f"Left out: {', '.join(cases)}: {reason}")


def print_files(files: dict[str, Path]) -> None:
    """Print each written file's kind and path, and the review notice."""
    for kind, path in files.items():
        print_line(f"{kind}: {path}")
    stdout_console.print("Not a medical device: a clinician must review this contour.")


def print_patients(inventory: "CaseInventory") -> None:
    """Print each patient's cases with their ROIs, the ROI names found, and the exclusions."""
    cases_by_patient = defaultdict(list)
    for entry in inventory.entries:
        cases_by_patient[entry.patient].append(
            f"{entry.name} [{' + '.join(entry.rois) or 'no tumour'}]"
        )
    for patient, cases in cases_by_patient.items():
        print_line(f"{patient}: {'; '.join(cases)}")
    names = (f"{name} ({count})" for name, count in inventory.roi_names.most_common())
    print_line(f"ROI names found: {', '.join(names) or 'none'}")
    for name, reason in inventory.excluded:
        print_line(f"Left out: {name}: {reason}")


def print_totals(inventory: "CaseInventory") -> None:
    """Print the inventory's notes, and its numbers of cases, patients and exclusions."""
    for note in inventory.notes:
        print_line(note)
    patient_count = len({entry.patient for entry in inventory.entries})
    case_count, excluded_count = len(inventory.entries), len(inventory.excluded)
    print_line(f"{case_count} cases of {patient_count} patients; {excluded_count} left out")


class ProgressPrinter:
    """Prints training progress to stderr. `fold_count` is None if only one fold is trained."""

    def __init__(self, *, fold_count: int | None) -> None:
        self._fold_count = fold_count
        self._last_printed: dict[int, TrainingProgress] = {}

    def on_case_preprocessed(self, done_count: int, total_count: int) -> None:
        """Print the count at intervals of 10 cases or 10 %, whichever is more."""
        if (
            done_count == total_count
            or done_count % max(total_count // _PREPROCESSING_PROGRESS_LINES, 10) == 0
        ):
            stderr_console.print(f"Prepared {done_count} of {total_count}")

    def on_fold_skipped(self, fold: int) -> None:
        """Report that an earlier run finished `fold`."""
        stderr_console.print(f"Fold {fold} was finished earlier. Delete OUT.run to train it anew.")

    def on_step(self, fold: int, progress: "TrainingProgress") -> None:
        """Print the loss and the time left at each 2 % of a fold, and at each validation."""
        last_printed = self._last_printed.get(fold)
        if (
            last_printed
            and progress.dice is None
            and progress.fraction < min(last_printed.fraction + 1 / _PROGRESS_LINES_PER_FOLD, 1)
        ):
            return
        parts = [f"fold {fold}"] if self._fold_count else []
        parts += [
            f"{progress.fraction:4.0%}",
            f"step {progress.steps}",
            f"loss {progress.loss:.3f}",
        ]
        remaining_folds = (
            1 - progress.fraction + (self._fold_count - 1 - fold if self._fold_count else 0)
        )
        parts.append(f"{progress.seconds / progress.fraction * remaining_folds / 60:.1f} min left")
        if progress.dice is not None:
            parts.append(f"Dice on patients left out {progress.dice:.3f}")
        stderr_console.print("  ".join(parts))
        self._last_printed[fold] = progress
