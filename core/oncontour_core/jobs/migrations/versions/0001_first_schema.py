"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "jobs",
        sa.Column("number", serial, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("sender", sa.Text, nullable=False),
        sa.Column("route", sa.Text),
        sa.Column("model_name", sa.Text, nullable=False),
        sa.Column("model_sha256", sa.Text),
        sa.Column("wanted_series", sa.Text),
        sa.Column("series_instance_uid", sa.Text),
        sa.Column("patient_id", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.Column("refusal", sa.Text),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("supersedes", sa.Text),
        sa.Column("superseded_by", sa.Text),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Column("report", sa.JSON(none_as_null=True)),
        sa.Column("has_rtstruct", sa.Boolean, nullable=False),
        sa.Column("has_images", sa.Boolean, nullable=False),
        sa.UniqueConstraint("id", name="jobs_id"),
        sa.Index("jobs_by_status", "status", "number"),
        sa.Index("jobs_by_series", "series_instance_uid"),
        sa.Index("jobs_by_patient", "patient_id"),
        sa.Index("jobs_by_retention", "has_images", "ended_at"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "deliveries",
        sa.Column("number", serial, primary_key=True),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("ae_title", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("delivered_at", sa.Double),
        sa.Index("deliveries_by_job", "job_id"),
        sa.Index("deliveries_by_status", "status", "due_at"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "arrivals",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("route", sa.Text, nullable=False),
        sa.Column("series_instance_uid", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("sender", sa.Text, nullable=False),
        sa.Column("clean", sa.Boolean, nullable=False),
        sa.UniqueConstraint("route", "series_instance_uid", name="arrivals_series"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("alive_until", sa.Double, nullable=False),
    )
    op.create_table(
        "audit",
        sa.Column("number", serial, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("job_id", sa.Text),
        sa.Column("detail", sa.Text, nullable=False),
        sa.Index("audit_by_job", "job_id"),
        sqlite_autoincrement=True,
    )
