"""Models, and the routes that run them."""

from fastapi import APIRouter

from oncontour_service.application import system
from oncontour_service.application.schemas import (
    Echo,
    Element,
    Model,
    ModelChange,
    ModelVersion,
    Text,
)
from oncontour_service.gateway.dependencies import PrincipalDep, ServiceDep
from oncontour_service.gateway.problems import describe_problems
from oncontour_service.settings import Route

router = APIRouter(tags=["Operation"])


@router.get("/models", responses=describe_problems({500: "An installed model is damaged"}))
def list_models(service: ServiceDep, principal: PrincipalDep) -> list[Model]:
    """List the installed models."""
    return system.list_models(service, principal)


@router.get("/models/{name}/card")
def model_card(service: ServiceDep, principal: PrincipalDep, name: str) -> Element:
    """Get a model's card as a tree of elements."""
    return system.get_model_card(service, principal, name)


@router.get("/routes")
def list_routes(service: ServiceDep, principal: PrincipalDep) -> list[Route]:
    """List the called AE titles, each with its model and destinations."""
    return system.list_routes(service, principal)


@router.post(
    "/routes/echo", responses=describe_problems({404: "The route has no such destination"})
)
def echo(service: ServiceDep, principal: PrincipalDep, route: Text, destination: Text) -> Echo:
    """Send a C-ECHO to one of a route's destinations. Both are named by their AE titles."""
    return system.echo_destination(service, principal, route, destination)


@router.get("/routes/model-changes")
def list_model_changes(service: ServiceDep, principal: PrincipalDep) -> list[ModelChange]:
    """List routes whose changed model is not yet acknowledged. Their results are marked."""
    return system.list_model_changes(service, principal)


@router.post(
    "/routes/acknowledge",
    responses=describe_problems(
        {404: "There is no such route", 409: "The route runs another model"}
    ),
)
def acknowledge_model(
    service: ServiceDep, principal: PrincipalDep, route: Text, model_sha256: Text
) -> ModelVersion:
    """Accept the model with this hash for the route, which ends the alarm and the marking."""
    return system.acknowledge_model(service, principal, route, model_sha256)
