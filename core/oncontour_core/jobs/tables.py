"""The current schema. Times are Unix timestamps in seconds. A change here needs a migration.

A column with a `key` has that name in Python, and its first name in the database.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Row,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

from oncontour_core.imaging.prompts import Prompts, decode_prompts, encode_prompts

metadata = MetaData()

_SERIAL_TYPE = BigInteger().with_variant(Integer, "sqlite")


class _PromptList(TypeDecorator[Prompts]):
    """`Prompts`, stored as a JSON array, or as NULL if there are none."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def process_bind_param(self, value: Prompts | None, dialect: Dialect) -> object:
        return encode_prompts(value) if value else None

    def process_result_value(self, value: object, dialect: Dialect) -> Prompts:
        return decode_prompts(value) if value else ()


def get_row_values(table: Table, row: Row[*tuple[Any, ...]]) -> dict[str, Any]:
    """Return the values of a `row` with all columns of `table`, by column key."""
    return dict(zip(table.c.keys(), row, strict=True))


jobs = Table(
    "jobs",
    metadata,
    Column("number", _SERIAL_TYPE, primary_key=True),
    Column("id", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("sender", Text, nullable=False),
    Column("route", Text),
    Column("model_name", Text, nullable=False),
    Column("model_sha256", Text),
    Column("wanted_series", Text, key="series_selector"),
    Column("series_instance_uid", Text),
    Column("patient_id", Text),
    Column("fingerprint", Text),
    Column("refusal", Text, key="rejection_reason"),
    Column("revision", Integer, nullable=False),
    Column("supersedes", Text),
    Column("superseded_by", Text),
    Column("attempt", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("report", JSON(none_as_null=True)),
    Column("has_rtstruct", Boolean, nullable=False),
    Column("has_images", Boolean, nullable=False),
    Column("patient_name", Text),
    Column("description", Text),
    Column("frame_of_reference_uid", Text),
    Column("keywords", Text, key="search_text"),
    Column("verdict", Text),
    Column("rating", Text),
    Column("comment", Text),
    Column("any_model", Boolean, key="allow_model_fallback"),
    Column("series_key", Text),
    Column("lease_seconds", Double),
    Column("prompts", _PromptList),
    Column("rejection_code", Text),
    UniqueConstraint("id", name="jobs_id"),
    Index("jobs_by_keywords", "number", "search_text"),  # a covering index for searches
    Index("jobs_by_verdict", "verdict", "number"),
    Index("jobs_by_rating", "rating", "model_name"),
    Index("jobs_by_route", "route", "number"),
    Index("jobs_by_status", "status", "number"),
    Index("jobs_by_series", "series_instance_uid"),
    Index("jobs_by_patient", "patient_id"),
    Index("jobs_by_retention", "has_images", "ended_at"),
    sqlite_autoincrement=True,
)

# Every series of a job. `jobs.series_instance_uid` repeats the UID of the `planning` series.
job_inputs = Table(
    "job_inputs",
    metadata,
    Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("role", Text, primary_key=True),
    Column("series_uid", Text, primary_key=True),
    Index("job_inputs_by_series", "series_uid"),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("number", _SERIAL_TYPE, primary_key=True),
    Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("ae_title", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("error", Text),
    Column("delivered_at", Double),
    Column("warning", Text),
    Index("deliveries_by_job", "job_id"),
    Index("deliveries_by_status", "status", "due_at"),
    sqlite_autoincrement=True,
)

arrivals = Table(
    "arrivals",
    metadata,
    Column("id", Text, primary_key=True),
    Column("route", Text, nullable=False),
    Column("series_instance_uid", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("sender", Text, nullable=False),
    Column("clean", Boolean, key="transfer_ok", nullable=False),
    Column("series_key", Text),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("device", Text, nullable=False),
    Column("alive_until", Double, key="expires_at", nullable=False),
    Column("host", Text),
    Column("heartbeat_at", Double),
)

hints = Table(
    "hints",
    metadata,
    Column("route", Text, primary_key=True),
    Column("patient_id", Text, primary_key=True),
    Column("frame_of_reference_uid", Text, primary_key=True),
    Column("received_at", Double, nullable=False),
    Column("last_job_number", BigInteger, nullable=False, server_default="0"),
    Column("prompts", _PromptList, nullable=False),
)

approvals = Table(
    "approvals",
    metadata,
    Column("number", _SERIAL_TYPE, primary_key=True),
    Column("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("received_at", Double, nullable=False),
    Column("sender", Text, nullable=False),
    Column("marked_approved", Boolean, nullable=False),
    Column("rois", JSON, nullable=False),
    Column("model_name", Text, nullable=False),
    Column("model_version", Text, nullable=False),
    Column("model_sha256", Text, nullable=False),
    Column("hinted", Boolean, nullable=False),
    Column("approved_cc", Double, nullable=False),
    Column("dice", Double, nullable=False),
    Column("surface_dice_2mm", Double, nullable=False),
    Column("hd95_mm", Double),
    Column("added_path_length_mm", Double, nullable=False),
    Column("volume_difference_cc", Double, nullable=False),
    UniqueConstraint("job_id", name="approvals_job"),
    Index("approvals_by_model", "model_sha256", "hinted", "number"),
    sqlite_autoincrement=True,
)

audit = Table(
    "audit",
    metadata,
    Column("number", _SERIAL_TYPE, primary_key=True),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("job_id", Text),
    Column("detail", Text, nullable=False),
    Column("code", Text),
    Index("audit_by_job", "job_id"),
    sqlite_autoincrement=True,
)

route_models = Table(
    "route_models",
    metadata,
    Column("route", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("sha256", Text, nullable=False),
)

# Deleted jobs whose files may still be on disk.
pending_deletions = Table(
    "pending_deletions",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("patient_key", Text),
    Column("was_last_job", Boolean, nullable=False),
)

# One row, which `retention_clock.py` describes.
retention_clock = Table(
    "retention_clock",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("checked_at", Double, nullable=False),
    Column("steps", JSON, nullable=False),
)
