"""Typer options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from oncontour_service.settings import ServiceSettings


ConfigOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings, as TOML.")]
DataDirOption = Annotated[Path | None, typer.Option(help="Where scans, results and jobs are kept.")]
SeriesSelectorOption = Annotated[
    str | None, typer.Option("--series", help="A series' UID, number or description.")
]

MODEL_HELP = "A model's name, or a bundle's directory."
DATA_HELP = "Labelled scans: a DICOM export, or NIfTI files."
RoiOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="The tumour's ROI, or a pattern. Repeat for alternatives. "
        "STRUCTURE=PATTERN is for a further structure.",
    ),
]
IgnoreOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="ROIs that count neither for nor against.")
]
SeriesOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A series' description or directory, or a pattern."),
]


def load_settings_with_options(
    config: Path | None,
    *,
    data_dir: Path | None = None,
    http_port: int | None = None,
    dicom_port: int | None = None,
) -> "ServiceSettings":
    """Return `load_settings(config)`, overridden by each option that is not None."""
    from oncontour.settings import load_settings

    overrides: dict[str, object] = {} if data_dir is None else {"data_dir": data_dir}
    for table, port in (("http", http_port), ("dicom", dicom_port)):
        if port is not None:
            overrides[table] = {"port": port}
    return load_settings(config, **overrides)
