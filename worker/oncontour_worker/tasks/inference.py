"""The supervised inference process, which decodes images and holds the models."""

import gc
import signal
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from multiprocessing.connection import Connection

from oncontour_core.errors import OncontourError, UnusableInput, UnusableModel
from oncontour_core.jobs.series_summary import SeriesSummary, read_series_summary
from oncontour_core.logs import configure_logs, get_logger
from oncontour_core.report import Report
from oncontour_models.inference.segmenter import Segmenter
from oncontour_worker.pipeline.run import run_pipeline
from oncontour_worker.settings import WorkerSettings
from oncontour_worker.tasks.messages import InferenceRequest, InferenceResponse

_log = get_logger(__name__)

_MAX_CACHED_MODELS = 4


def serve_requests(pipe: Connection, settings: WorkerSettings, preloaded_models: list[str]) -> None:
    """Load `preloaded_models`, send None or their `UnusableModel`, then answer each request."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C lets the current job finish
    configure_logs()
    load_cached = lru_cache(_MAX_CACHED_MODELS)(
        lambda bundle: Segmenter.load(bundle, settings.runtime)
    )

    def load_segmenter(name: str, sha256: str | None) -> Segmenter:
        try:
            return load_cached(settings.catalogue.find_bundle(name, sha256=sha256))
        except UnusableInput as error:  # the bundle existed when the job was accepted
            raise UnusableModel(str(error), code="model_unavailable") from error

    def handle_request(request: InferenceRequest) -> InferenceResponse:
        try:
            result = run_pipeline(
                request.scan_path,
                load_segmenter(request.model_name, request.model_sha256),
                series_selector=request.series_selector,
                limits=settings.limits,
                lineage=request.lineage,
                acknowledged_sha256=request.acknowledged_sha256,
                prompts=request.prompts,
            )
        except OncontourError as error:
            if request.allow_model_fallback and (
                fallback_name := settings.catalogue.find_model_for_modality(error)
            ):
                return handle_request(
                    replace(request, model_name=fallback_name, allow_model_fallback=False)
                )
            return InferenceResponse(
                Report.from_error(error),
                None,
                read_series_summary(request.scan_path, settings.limits),
            )
        summary = SeriesSummary.from_identity(result.series.identity, result.series.description)
        return InferenceResponse(result.report, result.rtstruct, summary, request.model_name)

    try:
        for name in preloaded_models:
            load_segmenter(name, None).warm_up()
    except UnusableModel as error:
        pipe.send(error)
        return
    try:
        with suppress(EOFError, ConnectionError):  # the worker has exited
            gc.freeze()  # or each full collection would walk all that the imports left
            pipe.send(None)
            while True:
                pipe.send(handle_request(pipe.recv()))
    except Exception:
        _log.exception("pipeline_crashed")
        raise SystemExit(1) from None
