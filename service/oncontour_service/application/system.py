"""The installation's models, routes, workers, alerts and health."""

from oncontour_core.jobs import route_models, workers
from oncontour_core.jobs.principals import Principal, Role
from oncontour_models.bundles.bundle import open_bundle
from oncontour_service import metrics
from oncontour_service.application.access import require_role
from oncontour_service.application.errors import ConflictError, NotFoundError, UnavailableError
from oncontour_service.application.schemas import Echo, Model
from oncontour_service.application.service import Service
from oncontour_service.feedback import model_changes
from oncontour_service.node import scu
from oncontour_service.readiness import find_outages
from oncontour_service.review import alerts, cards
from oncontour_service.settings import Route


def list_models(service: Service, principal: Principal) -> list[Model]:
    """Return the installed models. Raises `UnusableModel` if one is damaged."""
    require_role(principal, Role.VIEWER)
    directories = service.settings.catalogue.list_model_directories()
    bundles = {name: open_bundle(directory) for name, directory in directories.items()}
    return [
        Model(
            name=name,
            version=bundle.manifest.version,
            sha256=bundle.sha256,
            licence=bundle.manifest.licence,
            default=name == service.settings.default_model,
            task=bundle.manifest.task,
        )
        for name, bundle in bundles.items()
    ]


def get_model_card(service: Service, principal: Principal, model_name: str) -> cards.Element:
    """Return the model's card. Raises `UnusableInput` if no such model is installed."""
    require_role(principal, Role.VIEWER)
    return cards.parse_model_card(service.settings.catalogue.find_bundle(model_name))


def list_model_changes(service: Service, principal: Principal) -> list[model_changes.ModelChange]:
    """Return the routes whose installed model is not acknowledged."""
    require_role(principal, Role.VIEWER)
    return model_changes.list_model_changes(service.store, service.settings)


def acknowledge_model(
    service: Service, principal: Principal, route_title: str, model_sha256: str
) -> route_models.ModelVersion:
    """Acknowledge the route's installed model, and return it.

    Raises `NotFoundError` for an unknown route, and `ConflictError` for another model's hash.
    """
    require_role(principal, Role.ADMIN)
    if (route := service.settings.routes_by_title.get(route_title)) is None:
        raise NotFoundError("There is no such route.", code="route_not_found")
    model = model_changes.find_installed_model(service.settings, route)
    if model is None or model.sha256 != model_sha256:
        raise ConflictError(
            "model_sha256 is not the hash of the route's installed model.",
            code="model_hash_mismatch",
        )
    route_models.acknowledge_model(service.store, route_title, model, principal.actor)
    return model


def list_routes(service: Service, principal: Principal) -> list[Route]:
    """Return the configured routes, or the default one."""
    require_role(principal, Role.VIEWER)
    return list(service.settings.routes_by_title.values())


def echo_destination(
    service: Service, principal: Principal, route_title: str, destination_title: str
) -> Echo:
    """Send a C-ECHO to a destination of the route. Raises `NotFoundError` if it has none such."""
    require_role(principal, Role.ADMIN)
    if (destination := service.settings.find_destination(route_title, destination_title)) is None:
        raise NotFoundError(
            "There is no such route, or it has no such destination.", code="destination_not_found"
        )
    error = scu.send_c_echo(route_title, destination, service.settings.dicom)
    return Echo(answered=error is None, error=error)


def list_workers(service: Service, principal: Principal) -> list[workers.LiveWorker]:
    """Return the workers whose heartbeat has not expired."""
    require_role(principal, Role.VIEWER)
    return workers.list_live_workers(service.store)


def list_alerts(service: Service, principal: Principal) -> list[alerts.Notice]:
    """Return the current alerts. Some name patients."""
    require_role(principal, Role.VIEWER)
    return alerts.list_alerts(service.assembler)


def render_metrics(service: Service, principal: Principal) -> bytes:
    """Return the metrics in Prometheus' text format."""
    require_role(principal, Role.VIEWER)
    pending_count = service.assembler.pending_series_count
    return metrics.render_metrics(service.store, service.settings, pending_count)


def check_readiness(service: Service) -> int:
    """Return the number of live workers, or raise `UnavailableError` for the first outage.

    It needs no principal, since health probes have none.
    """
    if outage := next(find_outages(service.store, service.settings), None):
        raise UnavailableError(f"{outage.title}. {outage.remediation}", code=outage.code)
    return len(workers.list_live_workers(service.store))
