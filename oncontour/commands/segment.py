"""`oncontour segment`."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oncontour import api
from oncontour.commands import console, options
from oncontour_core.errors import OncontourError, UnusableInput
from oncontour_core.files import write_atomically

if TYPE_CHECKING:
    from oncontour_core.report import Report
    from oncontour_worker.pipeline.run import Result


def segment(
    scan: Annotated[Path, typer.Argument(help="A zip or a directory of DICOM files.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The RTSTRUCT to write.")],
    report: Annotated[Path | None, typer.Option(help="Also write the report, as JSON.")] = None,
    preview: Annotated[
        Path | None, typer.Option("--picture", help="Also write the contour on the scan, as PNG.")
    ] = None,
    nifti: Annotated[
        Path | None, typer.Option(help="Also write the mask, as .nii.gz or .nii.")
    ] = None,
    seg: Annotated[Path | None, typer.Option(help="Also write a DICOM Segmentation.")] = None,
    model: Annotated[str | None, typer.Option(help=options.MODEL_HELP)] = None,
    series: options.SeriesSelectorOption = None,
    near: Annotated[
        str | None,
        typer.Option(
            metavar="X,Y,Z[:X,Y,Z]", help="Contour only the lesion at this point, or in this box."
        ),
    ] = None,
    config: options.ConfigOption = None,
) -> None:
    """Contour one scan, with no server. Exits 0 on a result, 2 if refused, 1 if failed."""
    gc.disable()  # one short run gains nothing from collection
    requested_paths = {
        "RTSTRUCT": output,
        "Report": report,
        "Picture": preview,
        "NIfTI": nifti,
        "SEG": seg,
    }
    output_paths = {kind: path for kind, path in requested_paths.items() if path}
    with console.exit_on_error():
        _check_outputs_unused(list(output_paths.values()))
        try:
            result = _segment_with_progress(
                scan, model=model, series=series, near=near, config=config
            )
        except OncontourError as error:
            _print_patients(error)
            if report:
                write_atomically(report, _encode_error_report(error))
            raise
        contents = {path: _ENCODERS[kind](result, path) for kind, path in output_paths.items()}
        for path, content in contents.items():
            write_atomically(path, content)
    console.print_report(result.report)
    console.print_files(output_paths)
    gc.freeze()  # skips the collection at exit


def _check_outputs_unused(paths: list[Path]) -> None:
    """Refuse existing paths: after a refusal, an old file could be taken for this patient's."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise UnusableInput("Two of the files to write have one name.", code="duplicate_output")
    for path in paths:
        if path.exists():
            raise UnusableInput(
                f"{path} exists, and may be another patient's. Choose a new name.",
                code="output_exists",
            )
        path.parent.mkdir(parents=True, exist_ok=True)


def _segment_with_progress(
    scan: Path, *, model: str | None, series: str | None, near: str | None, config: Path | None
) -> "Result":
    from oncontour_core.timing import STAGES

    with console.create_progress_bar() as progress_bar:
        task_id = progress_bar.add_task("load the model", total=len(STAGES))

        def update_progress(stage: str, fraction: float) -> None:
            progress_bar.update(
                task_id,
                description=stage.replace("_", " "),
                completed=STAGES.index(stage) + fraction,
            )

        return api.segment(
            scan, model=model, series=series, near=near, config=config, on_progress=update_progress
        )


def _print_patients(error: OncontourError) -> None:
    """Print the patients' identities, which the error omits because it is stored and logged."""
    from oncontour_core.imaging.dicom.series_selection import MultiplePatientsError

    if isinstance(error, MultiplePatientsError):
        for number, (patient_id, name) in enumerate(error.patients, start=1):
            console.print_status(f"Patient {number}: {name} ({patient_id})")


def _encode_error_report(error: OncontourError) -> bytes:
    from oncontour_core.report import Report

    return _encode_report(Report.from_error(error))


def _encode_report(report: "Report") -> bytes:
    return report.model_dump_json(indent=2).encode() + b"\n"


def _encode_preview(result: "Result", _path: Path) -> bytes:
    from oncontour_core.imaging.preview import encode_preview

    return encode_preview(result.image, result.rois)


def _encode_nifti(result: "Result", path: Path) -> bytes:
    from oncontour_core.imaging.nifti import encode_nifti
    from oncontour_core.imaging.structures.roi import union

    return encode_nifti(union(result.rois, result.series.grid), compressed=path.suffix != ".nii")


def _encode_seg(result: "Result", _path: Path) -> bytes:
    from oncontour_core.imaging.structures.seg_writer import encode_seg

    return encode_seg(result.series, result.rois, result.model)


_ENCODERS: dict[str, Callable[["Result", Path], bytes]] = {
    "RTSTRUCT": lambda result, _path: result.rtstruct,
    "Report": lambda result, _path: _encode_report(result.report),
    "Picture": _encode_preview,
    "NIfTI": _encode_nifti,
    "SEG": _encode_seg,
}
