"""Runs a commissioning: the phantoms, and then the clinic's cases."""

import platform
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from oncontour.commissioning import targets
from oncontour.commissioning.phantoms import POSITIONS, evaluate_phantom, send_phantom
from oncontour.commissioning.record import Check, CommissioningRecord, Tolerances
from oncontour_core.errors import UnusableInput
from oncontour_core.version import VERSION
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.datasets.selection import CaseSelection
from oncontour_models.inference.sites import get_site
from oncontour_service.feedback.matching import build_gtv_rule
from oncontour_service.settings import Route, ServiceSettings


@dataclass(frozen=True)
class CommissioningOptions:
    """The options of `oncontour commission`."""

    model: str | None
    route: str | None
    cases_directory: Path | None
    rois: tuple[str, ...]
    description: str
    calling_ae_title: str
    host: str | None
    ca: Path | None
    ignored: tuple[str, ...]
    series: str | None
    tolerances: Tolerances


def run_commissioning(
    settings: ServiceSettings,
    options: CommissioningOptions,
    run_directory: Path,
    print_line: Callable[[str], None],
) -> CommissioningRecord:
    """Run the checks, write their files to the new `run_directory`, and return the record.

    Raises `UnusableInput` if `options` conflict with each other, the settings or the service.
    """
    route = _find_route(settings, options)
    model_name = route.model if route else options.model or settings.default_model
    bundle = settings.catalogue.find_bundle(model_name)
    _check_options(bundle, options)
    versions = {"oncontour": VERSION, "Python": platform.python_version()}
    phantoms, models, cases = [], [], {}
    case_checks: list[Check] = []
    exclusions: list[tuple[str, str]] = []
    run_directory.mkdir(parents=True)
    if _accepts_phantom(bundle):
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            targets.open_running_target(
                settings, route, options.calling_ae_title, options.host, options.ca
            )
            if route
            else targets.open_temporary_target(
                settings, model_name, Path(temporary_directory)
            ) as target,
        ):
            versions["Service"] = target.get_response("/openapi.json").json()["info"]["version"]
            for sent in [
                send_phantom(target, position, options.description) for position in POSITIONS
            ]:
                phantom, model = evaluate_phantom(target, sent, run_directory)
                print_line(f"{sent.position}: {phantom.volume_cc:.1f} cc, Dice {phantom.dice:.3f}")
                phantoms.append(phantom)
                models.append(model)
    if options.cases_directory:
        from oncontour.commissioning.tolerances import check_cases, format_case_name
        from oncontour_models.evaluation.exclusions import read_exclusions
        from oncontour_models.evaluation.report import evaluate_model  # a slow import
        from oncontour_models.inference.segmenter import Segmenter

        segmenter = Segmenter.load(bundle, settings.runtime)
        models.append(segmenter.identity)
        selection = CaseSelection.from_task(
            options.cases_directory,
            bundle.manifest.task,
            rois=options.rois,
            ignored=options.ignored,
            series=options.series,
        )
        selection = replace(selection, gtv_rule=build_gtv_rule(settings.feedback))
        scores = evaluate_model(segmenter, selection, run_directory / "cases")
        cases = {format_case_name(score): score.dice for score in scores}
        case_checks = check_cases(scores, options.tolerances)
        exclusions = read_exclusions(run_directory / "cases")
    if any(model.sha256 != bundle.sha256 for model in models):
        raise UnusableInput(
            f"The service runs another {model_name} than these settings have installed.",
            code="model_mismatch",
        )
    return CommissioningRecord(
        made_at=datetime.now().astimezone(),
        machine=f"{platform.node()}, {platform.platform()}",
        route=options.route,
        versions=versions,
        model=models[0],
        phantoms=phantoms,
        cases=cases,
        tolerances=options.tolerances if options.cases_directory else None,
        case_checks=case_checks,
        left_out=exclusions,
    )


def _accepts_phantom(bundle: Bundle) -> bool:
    return get_site(bundle.manifest.task).name == "lung"


def _find_route(settings: ServiceSettings, options: CommissioningOptions) -> Route | None:
    if options.route is None:
        return None
    routes = settings.routes_by_title
    if options.model:
        raise UnusableInput(
            "A route has its own model. Give --route or --model, and not both.",
            code="conflicting_options",
        )
    if options.route not in routes:
        raise UnusableInput(
            f"There is no route {options.route}. There is: {', '.join(routes)}.",
            code="route_not_found",
        )
    if not routes[options.route].accepts_description(options.description):
        raise UnusableInput(
            "The route would ignore the phantom. Give a --description that it accepts.",
            code="description_mismatch",
        )
    return routes[options.route]


def _check_options(bundle: Bundle, options: CommissioningOptions) -> None:
    if not options.cases_directory and (options.ignored or options.series):
        raise UnusableInput(
            "--ignore and --series choose among --cases. Give that too.", code="missing_option"
        )
    if options.cases_directory and not options.cases_directory.is_dir():
        raise UnusableInput(
            f"{options.cases_directory} is not a directory.", code="not_a_directory"
        )
    if not _accepts_phantom(bundle) and (options.route or not options.cases_directory):
        raise UnusableInput(
            "The phantom is a lung CT, which this model does not take. "
            "Commission it with --model and --cases.",
            code="phantom_not_supported",
        )
