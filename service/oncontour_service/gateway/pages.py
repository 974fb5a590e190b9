"""The review pages. Their files hold no data: the browser asks the API for that, in a session."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from oncontour_service import review
from oncontour_service.gateway.problems import BEARER_CHALLENGE

PAGES_STATIC_PATH = "/pages"

_PAGES_DIRECTORY = Path(review.__file__).parent / "pages"
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
SECURITY_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "Referrer-Policy": "same-origin",
}


def render_index_page(*, is_authenticated: bool) -> HTMLResponse:
    """Return `index.html`, with status 401 if unauthenticated. It then shows the sign-in form."""
    content = (_PAGES_DIRECTORY / "index.html").read_bytes()
    if is_authenticated:
        return HTMLResponse(content)
    return HTMLResponse(content, 401, BEARER_CHALLENGE)


def add_pages(app: FastAPI) -> None:
    """Serve the index page at `/`, and its static files at `PAGES_STATIC_PATH`."""

    @app.get("/", include_in_schema=False)
    def pages() -> HTMLResponse:
        return render_index_page(is_authenticated=True)

    app.mount(PAGES_STATIC_PATH, StaticFiles(directory=_PAGES_DIRECTORY), name="page_files")
