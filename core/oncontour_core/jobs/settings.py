"""The settings of the job store."""

from pathlib import Path

import platformdirs
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    SecretStr,
    field_validator,
)

from oncontour_core.limits import Limits
from oncontour_core.validation import ExpandedPath, StrictModel


class StoreSettings(StrictModel):
    """The location, capacity and retention period of the job store."""

    data_dir: ExpandedPath = Field(
        default_factory=lambda: Path(platformdirs.user_data_dir("oncontour", appauthor=False))
    )
    database_url: SecretStr | None = None
    image_retention_days: NonNegativeFloat = Field(default=14, alias="keep_images_days")
    min_free_gib: NonNegativeFloat = 1
    max_queued_jobs: PositiveInt = 200
    limits: Limits = Limits()

    @field_validator("database_url")
    @classmethod
    def _check_database_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            from sqlalchemy import exc, make_url  # slow, and of no use to `oncontour segment`

            try:
                driver = make_url(url.get_secret_value()).drivername
            except (exc.ArgumentError, ValueError):
                driver = None
            if driver not in ("postgresql", "postgresql+psycopg"):
                raise ValueError(
                    "must be postgresql://USER:PASSWORD@HOST:PORT/NAME, or left out for SQLite"
                )
        return url
