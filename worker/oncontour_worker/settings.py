"""A worker's models, runtime, timeouts and retries."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator

from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.validation import ExpandedPath, StrictModel
from oncontour_models.bundles.catalogue import DEFAULT_MODEL, ModelCatalogue
from oncontour_models.inference.runtime import RuntimeSettings


class SupervisionSettings(StrictModel):
    """The `[worker]` table."""

    lease_seconds: PositiveFloat = 20
    timeout_seconds: PositiveFloat = 900
    max_attempts: PositiveInt = 3
    concurrency: PositiveInt | None = Field(default=None, alias="lanes")
    heartbeat_file: ExpandedPath | None = Field(default=None, alias="alive_file")
    """Touched four times a lease, also in a database outage, for a container's health check."""


class WorkerSettings(StoreSettings):
    """The settings that a worker reads."""

    broker_url: SecretStr | None = None
    models_dir: ExpandedPath | None = None
    default_model: str = DEFAULT_MODEL
    runtime: RuntimeSettings = RuntimeSettings()
    worker: SupervisionSettings = SupervisionSettings()

    @property
    def catalogue(self) -> ModelCatalogue:
        """The shipped bundles, and those in `models_dir`, by default `data_dir/models`."""
        return ModelCatalogue(self.models_dir or Path(self.data_dir, "models"))

    @property
    def concurrency(self) -> int:
        """The number of in-process workers. On a GPU, a second one decodes during inference."""
        return self.worker.concurrency or (2 if self.runtime.device == "cuda" else 1)

    @field_validator("broker_url")
    @classmethod
    def _check_broker_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("redis://", "rediss://")):
            raise ValueError("must start with redis:// or rediss://")
        return url
