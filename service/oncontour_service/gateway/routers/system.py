"""Health, workers, alerts and metrics."""

from typing import Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from oncontour_service.application import system
from oncontour_service.application.schemas import LiveWorker, Notice
from oncontour_service.gateway.dependencies import PrincipalDep, ServiceDep

router = APIRouter(tags=["Operation"])


class Health(BaseModel):
    """The gateway is running."""

    status: Literal["ok"] = "ok"


class Readiness(Health):
    """The service can store and contour scans. `workers` is the number of live workers."""

    workers: int


@router.get("/healthz")
async def healthz() -> Health:
    """Check that the gateway is running."""
    return Health()


@router.get("/readyz")
def readyz(service: ServiceDep) -> Readiness:
    """Check the database, that the data directory and Redis take writes, and for a live worker."""
    return Readiness(workers=system.check_readiness(service))


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
def prometheus_metrics(service: ServiceDep, principal: PrincipalDep) -> Response:
    """Get the metrics in Prometheus' text format."""
    return Response(system.render_metrics(service, principal), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/workers")
def list_workers(service: ServiceDep, principal: PrincipalDep) -> list[LiveWorker]:
    """List the live workers."""
    return system.list_workers(service, principal)


@router.get("/attention")
def list_notices(service: ServiceDep, principal: PrincipalDep) -> list[Notice]:
    """List alarms, failing deliveries, incoming series, rejected callers and unused objects."""
    return system.list_alerts(service, principal)
