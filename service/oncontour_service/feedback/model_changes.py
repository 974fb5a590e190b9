"""Routes whose installed model is not the one that the site has acknowledged."""

from pydantic import BaseModel

from oncontour_core.errors import OncontourError
from oncontour_core.jobs import audit, route_models
from oncontour_core.jobs.route_models import ModelVersion
from oncontour_core.jobs.store import Store
from oncontour_service.settings import Route, ServiceSettings


class ModelChange(BaseModel):
    """A route's acknowledged model, and the different one that is installed."""

    route: str
    acknowledged: ModelVersion
    installed: ModelVersion


def find_installed_model(settings: ServiceSettings, route: Route) -> ModelVersion | None:
    """Return the model that `route` runs now; None if it is missing, damaged or not as pinned."""
    try:
        bundle = settings.catalogue.find_bundle(route.model, sha256=route.model_sha256)
    except OncontourError:
        return None
    manifest = bundle.manifest
    return ModelVersion(name=manifest.name, version=manifest.version, sha256=bundle.sha256)


def record_route_models(store: Store, settings: ServiceSettings) -> None:
    """Record a model for each route that has none. A `model_sha256` acknowledges its model."""
    for title, route in settings.routes_by_title.items():
        installed = find_installed_model(settings, route)
        route_models.record_initial_model(store, title, route.model, installed)
        if installed and route.model_sha256:
            route_models.acknowledge_model(store, title, installed, audit.SERVICE_ACTOR)


def list_model_changes(store: Store, settings: ServiceSettings) -> list[ModelChange]:
    """Return each route whose installed model has another hash than the acknowledged one."""
    changes = []
    for title, route in settings.routes_by_title.items():
        acknowledged = route_models.get_acknowledged_model(store, title)
        installed = find_installed_model(settings, route)
        if acknowledged and installed and acknowledged.sha256 != installed.sha256:
            changes.append(ModelChange(route=title, acknowledged=acknowledged, installed=installed))
    return changes
