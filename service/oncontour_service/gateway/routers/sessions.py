"""Browser sessions. Only `PUT /session` extends one, so polling cannot keep it alive.

A page sends its session token as a bearer token. A cookie would outlive the tab, and would be sent
to every other port of the same host. The routes are coroutines, as `TokenStore` requires.
"""

from typing import Annotated

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel

from oncontour_service.gateway.authentication import get_bearer_token
from oncontour_service.gateway.dependencies import AuthenticatorDep, PrincipalDep, ServiceDep

SESSION_PATH = "/session"
RELOAD_TIMEOUT_SECONDS = 10

router = APIRouter(prefix=SESSION_PATH, include_in_schema=False)


async def _get_token(request: Request) -> str:
    return get_bearer_token(request)


_Token = Annotated[str, Depends(_get_token)]


class Session(BaseModel):
    """A session's bearer token, and the time without input after which it expires."""

    token: str
    idle_timeout_seconds: float


@router.post("", status_code=201)
async def create_session(
    service: ServiceDep, authenticator: AuthenticatorDep, principal: PrincipalDep, token: _Token
) -> Session:
    """Exchange a key, a link's token or a session's token for a new session.

    A reloaded page exchanges its token, so that the previous page's `POST /session/unload`, which
    may arrive later, does not end the session.
    """
    authenticator.sessions.revoke_token(token)
    if principal.credential == "link":
        authenticator.consume_link(token)
    timeout_seconds = service.settings.http.session_idle_seconds
    return Session(
        token=authenticator.sessions.issue_token(principal.name, lifetime_seconds=timeout_seconds),
        idle_timeout_seconds=timeout_seconds,
    )


@router.put("", status_code=204)
async def renew_session(
    service: ServiceDep, authenticator: AuthenticatorDep, token: _Token
) -> None:
    """Restart the idle timeout. A page calls this after keyboard, pointer or wheel input."""
    timeout_seconds = service.settings.http.session_idle_seconds
    authenticator.sessions.set_expiry(token, lifetime_seconds=timeout_seconds)


@router.post("/unload", status_code=204)
async def unload_session(
    service: ServiceDep, authenticator: AuthenticatorDep, token: _Token
) -> None:
    """End the session unless a reloaded page exchanges it within `RELOAD_TIMEOUT_SECONDS`."""
    timeout_seconds = min(RELOAD_TIMEOUT_SECONDS, service.settings.http.session_idle_seconds)
    authenticator.sessions.set_expiry(token, lifetime_seconds=timeout_seconds)


@router.delete("", status_code=204)
async def delete_session(authenticator: AuthenticatorDep, token: _Token) -> None:
    """Sign out."""
    authenticator.sessions.revoke_token(token)
