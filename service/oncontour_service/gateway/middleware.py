"""Authentication, security headers and request metrics. No body is read before authentication."""

import re
import time
from urllib.parse import urlsplit

from fastapi import Request, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oncontour_core.jobs.principals import Principal
from oncontour_service import metrics, rejections
from oncontour_service.gateway import pages
from oncontour_service.gateway.authentication import Authenticator, get_bearer_token
from oncontour_service.gateway.problems import make_problem_response, make_unauthorised_response
from oncontour_service.gateway.routers.sessions import SESSION_PATH
from oncontour_service.settings import is_loopback

PUBLIC_PATHS = ("/healthz", "/readyz", "/openapi.json", "/docs")
DOCS_STATIC_PATH = "/docs/files"

_PUBLIC_PREFIXES = (f"{DOCS_STATIC_PATH}/", f"{pages.PAGES_STATIC_PATH}/")
_ANONYMOUS_OPERATIONS = re.compile(r"POST /segment|GET /jobs/[^/]+(/(rtstruct|nifti|seg))?")
_SIGN_IN = ("POST", SESSION_PATH)
_PROXY_HEADERS = (
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
)


def is_anonymous_operation(method: str, path: str) -> bool:
    """Whether a loopback caller needs no key for this, while `http.api_keys` is empty."""
    return _ANONYMOUS_OPERATIONS.fullmatch(f"{method} {path}") is not None


class AuthMiddleware:
    """Rejects unauthenticated and cross-origin requests, and sets `request.state.principal`."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request, started_at = Request(scope), time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Cache-Control"] = "no-store"
                headers["X-Content-Type-Options"] = "nosniff"
                if scope["path"] != "/docs":  # Swagger UI starts from an inline script
                    headers.update(pages.SECURITY_HEADERS)
                route = getattr(scope.get("route"), "name", None) or "none"
                metrics.REQUEST_HISTOGRAM.labels(route, message["status"]).observe(
                    time.perf_counter() - started_at
                )
            await send(message)

        await (self._check_request(request) or self._app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return the response to a rejected request, or set `state.principal` and return None."""
        address = request.client.host if request.client else "unknown"
        method, path, token = request.method, request.scope["path"], get_bearer_token(request)
        if not _has_own_origin(request) and not _is_from_own_page(request):
            detail = "Requests from other sites' pages are not allowed."
            return _reject_origin(address, "foreign_origin", detail)
        if path in PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES):
            return None
        principal = self._authenticator.authenticate_token(token, address)
        if principal and principal.credential == "link" and (method, path) != _SIGN_IN:
            principal = None
        if principal is None and (method, path) == ("GET", "/"):
            return pages.render_index_page(is_authenticated=False)
        if not token and self._authenticator.uses_generated_key:
            if not _has_loopback_host(request):  # DNS rebinding
                detail = "Without an API key, the service answers only as localhost."
                return _reject_origin(address, "foreign_host", detail)
            if is_anonymous_operation(method, path) and _is_direct_local_request(request, address):
                principal = Principal.from_anonymous(address)
        if principal is None:
            if not self._authenticator.is_temporary_token(token):  # their expiry is routine
                rejections.record_rejection(rejections.Rejection("key", address), status=401)
            return make_unauthorised_response()
        request.state.principal = principal
        return None


def _reject_origin(address: str, code: str, detail: str) -> Response:
    rejections.record_rejection(rejections.Rejection("origin", address), status=403)
    return make_problem_response(403, code, detail)


def _has_own_origin(request: Request) -> bool:
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    return origin is None or origin.partition("://")[2].lower() == host.lower()


def _is_from_own_page(request: Request) -> bool:
    """Behind a proxy that rewrites Host, a page's own Origin differs from it.

    No page can forge Sec-Fetch-Site, but browsers omit it on plain HTTP. Another site's page can
    set X-Requested-With only after a CORS preflight, which the gateway never grants.
    """
    headers = request.headers
    return headers.get("sec-fetch-site") == "same-origin" or "x-requested-with" in headers


def _is_direct_local_request(request: Request, address: str) -> bool:
    is_proxied = any(name in request.headers for name in _PROXY_HEADERS)
    return is_loopback(address) and _has_own_origin(request) and not is_proxied


def _has_loopback_host(request: Request) -> bool:
    try:
        return is_loopback(urlsplit(f"//{request.headers.get('host', '')}").hostname or "")
    except ValueError:
        return False
