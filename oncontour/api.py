"""The Python interface. Slow imports are deferred to the first call, so that `--help` is fast."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oncontour_core.timing import ProgressCallback
    from oncontour_models.bundles.bundle import Bundle
    from oncontour_models.inference.runtime import RuntimeSettings
    from oncontour_models.inference.segmenter import Segmenter
    from oncontour_worker.pipeline.run import Result

_pipeline_lock = threading.Lock()


def segment(
    scan: str | PathLike[str],
    *,
    model: str | Path | None = None,
    series: str | None = None,
    near: str | Sequence[float] | None = None,
    config: str | Path | None = None,
    on_progress: "ProgressCallback | None" = None,
) -> "Result":
    """Contour a zip or a directory of DICOM files. The model stays loaded for the next call.

    `near` limits the search to a point (x, y, z), or to a box written "x,y,z:x,y,z".
    The result has the `report`, the `rtstruct` file's bytes, the `masks` by ROI name, and the
    `image`. Raises `UnusableInput` where the service would say `refused`.
    """
    from oncontour.settings import load_settings
    from oncontour_core.errors import ModalityMismatchError
    from oncontour_core.imaging.prompts import parse_near

    settings = load_settings(Path(config) if config else None)
    prompts = parse_near(near)

    def run_with_bundle(bundle: "Bundle") -> "Result":
        with _pipeline_lock:
            segmenter = _load_segmenter(bundle, settings.runtime)  # compiles during the next import
            from oncontour_worker.pipeline.run import run_pipeline

            return run_pipeline(
                Path(scan),
                segmenter,
                series_selector=series,
                prompts=prompts,
                limits=settings.limits,
                on_progress=on_progress,
            )

    try:
        return run_with_bundle(settings.catalogue.resolve_bundle(model or settings.default_model))
    except ModalityMismatchError as error:
        if model or not (fallback_model := settings.catalogue.find_model_for_modality(error)):
            raise
    return run_with_bundle(settings.catalogue.find_bundle(fallback_model))


@lru_cache(2)
def _load_segmenter(bundle: "Bundle", runtime: "RuntimeSettings") -> "Segmenter":
    from oncontour_models.inference.segmenter import Segmenter

    return Segmenter.load(bundle, runtime)
