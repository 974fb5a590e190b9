"""FastAPI dependencies: the service, the principal and shared parameters."""

from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.prompts import Prompts, parse_near
from oncontour_service.application.schemas import Principal, Text
from oncontour_service.application.service import Service
from oncontour_service.gateway.authentication import Authenticator


def restrict_query_parameters(*names: str) -> Any:
    """Return a dependency that refuses query parameters that are repeated or not in `names`.

    FastAPI would ignore them, and a misspelt option would then give a different contour.
    """

    async def check_query(request: Request) -> None:
        given_names = [name for name, _ in request.query_params.multi_items()]
        if len(set(given_names) & set(names)) < len(given_names):
            raise UnusableInput(
                f"The query may hold each of these once: {', '.join(names)}.",
                code="unexpected_parameter",
            )

    return Depends(check_query)


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _get_authenticator(request: Request) -> Authenticator:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator


async def _get_principal(request: Request) -> Principal:
    principal: Principal = request.state.principal
    return principal


async def _parse_prompts(
    near: Annotated[
        Text | None, Query(description="A hint in patient coordinates: `x,y,z` or `x,y,z:x,y,z`")
    ] = None,
) -> Prompts:
    return parse_near(near)


ServiceDep = Annotated[Service, Depends(_get_service)]
AuthenticatorDep = Annotated[Authenticator, Depends(_get_authenticator)]
PrincipalDep = Annotated[Principal, Depends(_get_principal)]
PromptsDep = Annotated[Prompts, Depends(_parse_prompts)]
JobId = Annotated[str, Path(alias="id")]
