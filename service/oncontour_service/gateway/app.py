"""The ASGI application and its OpenAPI document."""

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from oncontour_core.version import VERSION
from oncontour_service.application.service import Service
from oncontour_service.gateway import pages
from oncontour_service.gateway.authentication import Authenticator
from oncontour_service.gateway.middleware import (
    DOCS_STATIC_PATH,
    PUBLIC_PATHS,
    AuthMiddleware,
    is_anonymous_operation,
)
from oncontour_service.gateway.problems import Problem, add_exception_handlers, describe_problems
from oncontour_service.gateway.routers import (
    dicomweb,
    jobs,
    models,
    quality,
    results,
    segment,
    sessions,
    system,
    viewer,
)

_COMMON_PROBLEMS = {
    401: "The API key is missing or wrong",
    403: "The Host or Origin is foreign",
    422: "A parameter is wrong",
    503: "The queue is full, or a part of the service is down. See `Retry-After`",
}


def create_app(service: Service) -> FastAPI:
    """Return the ASGI application with its middleware, routes and pages."""
    app = FastAPIOffline(  # its /docs page loads nothing from the internet
        title="oncontour",
        version=VERSION,
        summary="Draws the gross tumour volume on a planning scan. Not a medical device.",
        static_url=DOCS_STATIC_PATH,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
        responses=describe_problems(_COMMON_PROBLEMS),
    )
    authenticator = Authenticator(service.settings)
    app.state.service, app.state.authenticator = service, authenticator
    app.add_middleware(AuthMiddleware, authenticator=authenticator)
    add_exception_handlers(app)
    for module in (segment, jobs, results, viewer, dicomweb, quality, system, models, sessions):
        app.include_router(module.router)
    pages.add_pages(app)
    _extend_openapi_document(app, allows_anonymous=authenticator.uses_generated_key)
    return app


def _extend_openapi_document(app: FastAPI, *, allows_anonymous: bool) -> None:
    """Add the security scheme and `Problem` to FastAPI's cached OpenAPI document."""
    document = app.openapi()
    components = document["components"]
    schema = Problem.model_json_schema(
        ref_template="#/components/schemas/{model}", mode="serialization"
    )
    del schema["$defs"]  # those of `Job`, which the document already has
    components["schemas"]["Problem"] = schema
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["security"] = [] if path in PUBLIC_PATHS else [{"key": []}]
            if allows_anonymous and is_anonymous_operation(method.upper(), path):
                operation["security"].append({})
