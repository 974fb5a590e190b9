"""The service's settings: listening ports, allowed callers, routes and feedback.

Where a field has an alias, that is the only key that users can write, and the JSON field's name.
"""

import ipaddress
import re
from typing import Annotated, Self

from pydantic import (
    Field,
    FilePath,
    IPvAnyNetwork,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    StringConstraints,
    field_validator,
    model_validator,
)

from oncontour_core.errors import ConfigurationError, OncontourError
from oncontour_core.validation import StrictModel, require_pattern
from oncontour_models.bundles.manifest import Sha256
from oncontour_worker.settings import WorkerSettings

MIN_KEY_LENGTH = 16

AeTitle = Annotated[
    str,
    StringConstraints(strip_whitespace=True),
    require_pattern(r"[ -\[\]-~]{1,16}", "1 to 16 ASCII characters, with no backslash"),
]
ListeningPort = Annotated[int, Field(ge=0, le=65535)]


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`. No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Tls(StrictModel):
    """The PEM files of a TLS endpoint."""

    certificate: FilePath
    key: FilePath
    client_ca: FilePath | None = None
    """If set, clients must present a certificate signed by this CA."""


class HttpSettings(StrictModel):
    """The `http` table: the gateway's address, keys and timeouts."""

    host: str = "127.0.0.1"
    port: ListeningPort = 8000
    api_keys: dict[str, Annotated[SecretStr, Field(min_length=MIN_KEY_LENGTH)]] = {}
    """Keys by the name that the audit trail records. If it is empty, a key is generated."""
    tls: Tls | None = None
    allow_plain_http: bool = False
    """Permits a `host` other than loopback without `tls`, as behind a proxy that provides TLS."""
    session_idle_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 900
    sync_timeout_seconds: PositiveFloat = Field(default=600, alias="wait_seconds")
    idle_timeout_seconds: PositiveFloat = Field(default=60, alias="idle_seconds")

    @model_validator(mode="after")
    def _check_non_loopback_host(self) -> Self:
        if not is_loopback(self.host) and not self.api_keys:
            raise ValueError("api_keys must be set before host may be anything but loopback")
        if not is_loopback(self.host) and not self.tls and not self.allow_plain_http:
            raise ValueError(
                f"host {self.host!r} is not loopback, so keys and images would cross the network "
                "unencrypted. Set tls or, behind a proxy that provides TLS, allow_plain_http = true"
            )
        return self

    def format_url(self, port: int) -> str:
        """Return the gateway's base URL, given the `port` that it is bound to."""
        scheme = "https" if self.tls else "http"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{scheme}://{host}:{port}"


class Sender(StrictModel):
    """A DICOM peer that may open associations: its calling AE title and its network."""

    ae_title: AeTitle
    address: IPvAnyNetwork


class DicomSettings(StrictModel):
    """The `dicom` table: the storage SCP's address, allowed peers and timeouts."""

    host: str = "127.0.0.1"
    port: ListeningPort = 11112
    allowed_peers: tuple[Sender, ...] = Field(default=(), alias="senders")
    tls: Tls | None = None
    series_timeout_seconds: PositiveFloat = Field(default=5, alias="quiet_seconds")
    resend_timeout_seconds: PositiveFloat = Field(default=300, alias="resend_seconds")
    idle_timeout_seconds: PositiveFloat = Field(default=60, alias="idle_seconds")
    max_retry_seconds: PositiveFloat = 120
    max_associations: PositiveInt = 50

    @model_validator(mode="after")
    def _check_non_loopback_host(self) -> Self:
        if not is_loopback(self.host) and not self.allowed_peers:
            raise ValueError("senders must be set before host may be anything but loopback")
        return self

    def is_peer_allowed(self, address: str, ae_title: str | None = None) -> bool:
        """Return whether `senders` allows the peer. Without `ae_title`, check only `address`."""
        peer = ipaddress.ip_address(address)
        peer = getattr(peer, "ipv4_mapped", None) or peer
        return not self.allowed_peers or any(
            peer in sender.address and ae_title in (None, sender.ae_title)
            for sender in self.allowed_peers
        )


class Destination(StrictModel):
    """A DICOM node that receives a route's results."""

    ae_title: AeTitle
    host: Annotated[str, Field(min_length=1)]
    port: Annotated[int, Field(ge=1, le=65535)]
    tls_ca: FilePath | None = None
    """If set, results go over TLS, and this CA must have signed the certificate of `host`."""


class Route(StrictModel):
    """A called AE title, with the model that it runs and the destinations of its results."""

    called_ae_title: AeTitle
    model: str
    model_sha256: Sha256 | None = None
    series_description: re.Pattern[str] | None = None
    destination_nodes: tuple[Destination, ...] = Field(default=(), alias="send_to")

    @field_validator("destination_nodes")
    @classmethod
    def _check_unique_ae_titles(
        cls, destinations: tuple[Destination, ...]
    ) -> tuple[Destination, ...]:
        if len({destination.ae_title for destination in destinations}) < len(destinations):
            raise ValueError("two destinations have one ae_title")
        return destinations

    @property
    def destinations(self) -> list[str]:
        """The AE titles of `send_to`."""
        return [destination.ae_title for destination in self.destination_nodes]

    def accepts_description(self, description: str) -> bool:
        """Return whether `series_description` is unset or matches, ignoring case."""
        pattern = self.series_description
        return not pattern or bool(re.search(pattern.pattern, description, re.IGNORECASE))


class FeedbackSettings(StrictModel):
    """The `feedback` table: how approved structure sets are matched, scored and retained."""

    gtv_names: tuple[str, ...] = ()
    """Names or patterns that are tried, in order, before the TG-263 names and the ROI type."""
    additional_roi_names: tuple[str, ...] = Field(default=("GTVp[2-9]",), alias="further_names")
    """ROIs that match these patterns are added to the GTV."""
    require_approved: bool = True
    baseline_cases: Annotated[int, Field(ge=3, le=200)] = 20
    retain_cases: bool = Field(default=False, alias="keep_cases")


class ServiceSettings(WorkerSettings):
    """All settings of `oncontour serve`."""

    http: HttpSettings = HttpSettings()
    dicom: DicomSettings = DicomSettings()
    routes: tuple[Route, ...] = ()
    feedback: FeedbackSettings = FeedbackSettings()

    @model_validator(mode="after")
    def _check_routes_and_broker(self) -> Self:
        if len(self.routes_by_title) < len(self.routes):
            raise ValueError("routes: two have one called_ae_title")
        if self.broker_url and not self.database_url:
            raise ValueError("database_url: workers on a broker need PostgreSQL to share")
        return self

    @property
    def routes_by_title(self) -> dict[str, Route]:
        """The routes by called AE title. By default, `ONCONTOUR` runs `default_model`."""
        routes = self.routes or (Route(called_ae_title="ONCONTOUR", model=self.default_model),)
        return {route.called_ae_title: route for route in routes}

    def find_destination(self, route_title: str, ae_title: str) -> Destination | None:
        """Return the route's destination with `ae_title`, or None if either is unknown."""
        route = self.routes_by_title.get(route_title)
        for destination in route.destination_nodes if route else ():
            if destination.ae_title == ae_title:
                return destination
        return None

    def list_configured_models(self) -> list[str]:
        """Return the names of the default model and the routes' models.

        Raises `ConfigurationError` if one is not installed, or differs from its `model_sha256`.
        """
        references = {"default_model": (self.default_model, None)} | {
            f"routes.{index}.model": (route.model, route.model_sha256)
            for index, route in enumerate(self.routes)
        }
        for key, (name, sha256) in references.items():
            try:
                self.catalogue.find_bundle(name, sha256=sha256)
            except OncontourError as error:
                raise ConfigurationError(f"{key}: {error}", code=error.code) from error
        return list(dict.fromkeys(name for name, _ in references.values()))
