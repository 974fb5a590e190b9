"""`oncontour demo`, which `make run` calls."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from oncontour.commands import console, options
from oncontour_core.errors import UnusableInput


def demo(
    scan: Annotated[
        Path | None, typer.Argument(help="A zip or a directory. Without it, a phantom.")
    ] = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="Each run makes a new directory in it.")
    ] = Path("out"),
    series: options.SeriesSelectorOption = None,
) -> None:
    """Start a temporary service on loopback, send it one scan, and save what comes back."""
    from oncontour.temporary_service import run_temporary_service

    with console.exit_on_error(), tempfile.TemporaryDirectory() as temporary_directory:
        scan = scan and scan.expanduser()
        if scan and not scan.exists():
            raise UnusableInput(f"{scan} does not exist.", code="file_unreadable")
        with run_temporary_service(Path(temporary_directory)) as client:
            upload = _prepare_upload(scan, Path(temporary_directory))
            console.print_status(
                f"Sending {'the scan' if scan else 'a phantom'} to {client.url}/segment"
            )
            job, rtstruct = client.segment_scan(upload, series=series)
        run_directory = (
            output_directory.absolute()
            / f"{job.created_at.astimezone():%Y%m%d-%H%M%S}-{job.id[:6]}"
        )
        run_directory.mkdir(parents=True)
        files = {
            "RTSTRUCT": run_directory / "rtstruct.dcm",
            "Picture": run_directory / "contour.png",
            "Report": run_directory / "report.json",
        }
        files["RTSTRUCT"].write_bytes(rtstruct)
        files["Picture"].write_bytes(_encode_preview(upload, job.series_instance_uid, rtstruct))
        files["Report"].write_text(job.model_dump_json(indent=2), encoding="utf-8")
        if scan is None:
            files["Phantom"] = Path(shutil.copy(upload, run_directory))
    console.print_report(job)
    console.print_files(files)


def _prepare_upload(scan: Path | None, temporary_directory: Path) -> Path:
    from oncontour_core.imaging.phantom.thorax import scan_thorax, scanner_grid
    from oncontour_core.imaging.phantom.writing import ct_slices, write_zip

    if scan is None:
        return write_zip(
            ct_slices(scan_thorax(scanner_grid())), temporary_directory / "phantom.zip"
        )
    return (
        Path(shutil.make_archive(str(temporary_directory / "scan"), "zip", scan))
        if scan.is_dir()
        else scan
    )


def _encode_preview(scan: Path, series_instance_uid: str | None, rtstruct: bytes) -> bytes:
    """Draw the returned `rtstruct` on the scan, as a planning system would show it."""
    from oncontour_core.imaging.dicom.pixels import read_pixels
    from oncontour_core.imaging.dicom.series import read_series
    from oncontour_core.imaging.dicom.sources import open_sources
    from oncontour_core.imaging.preview import encode_preview
    from oncontour_core.imaging.structures.reading import read_rois

    with open_sources(scan) as sources:
        series = read_series(sources, series_selector=series_instance_uid)
        return encode_preview(read_pixels(series), read_rois(rtstruct, series))
