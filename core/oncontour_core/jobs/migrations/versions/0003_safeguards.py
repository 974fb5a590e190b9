"""Job inputs, prompts as JSON, reason codes, series keys, route models and retention state.

This module imports nothing from oncontour, so that it keeps its meaning when that changes.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("series_key", sa.Text))
    op.add_column("jobs", sa.Column("lease_seconds", sa.Double))
    with op.batch_alter_table("arrivals") as arrivals:
        arrivals.add_column(sa.Column("series_key", sa.Text))
        arrivals.drop_constraint("arrivals_series", type_="unique")
    op.add_column(
        "hints", sa.Column("last_job_number", sa.BigInteger, nullable=False, server_default="0")
    )
    op.execute(
        """
        UPDATE hints SET last_job_number = (
            SELECT COALESCE(MAX(number), 0) FROM jobs WHERE jobs.created_at < hints.received_at
        )
        """
    )
    op.add_column("deliveries", sa.Column("warning", sa.Text))
    op.add_column("workers", sa.Column("heartbeat_at", sa.Double))
    op.create_table(
        "route_models",
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
    )
    op.create_table(
        "pending_deletions",
        sa.Column("job_id", sa.Text, primary_key=True),
        sa.Column("patient_key", sa.Text),
        sa.Column("was_last_job", sa.Boolean, nullable=False),
    )
    op.create_table(
        "retention_clock",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("checked_at", sa.Double, nullable=False),
        sa.Column("steps", sa.JSON, nullable=False),
    )
    _relink_superseded_jobs()
    _add_job_inputs()
    _convert_hints_to_prompts()
    _add_reason_codes()


def _add_job_inputs() -> None:
    op.create_table(
        "job_inputs",
        sa.Column(
            "job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("role", sa.Text, primary_key=True),
        sa.Column("series_uid", sa.Text, primary_key=True),
        sa.Index("job_inputs_by_series", "series_uid"),
    )
    op.execute(
        """
        INSERT INTO job_inputs (job_id, role, series_uid)
        SELECT id, 'planning', series_instance_uid FROM jobs WHERE series_instance_uid IS NOT NULL
        """
    )


def _convert_hints_to_prompts() -> None:
    """Replace each `near`, which is `x,y,z` or `x,y,z:x,y,z`, with a list of one location."""
    connection = op.get_bind()
    for table_name, key_names in (
        ("jobs", ["number"]),
        ("hints", ["route", "patient_id", "frame_of_reference_uid"]),
    ):
        op.add_column(table_name, sa.Column("prompts", sa.JSON))
        table = sa.table(
            table_name, sa.column("prompts", sa.JSON), *map(sa.column, ["near", *key_names])
        )
        query = sa.select(table.c.near, *map(sa.column, key_names)).where(table.c.near.is_not(None))
        for near, *key_values in connection.execute(query).all():
            corners = [list(map(float, corner.split(","))) for corner in near.split(":")]
            location = {"low_mm": corners[0], "high_mm": corners[-1], "kind": "location"}
            key = dict(zip(key_names, key_values, strict=True))
            connection.execute(table.update().filter_by(**key).values(prompts=[location]))
        op.drop_column(table_name, "near")
    with op.batch_alter_table("hints") as hints:
        hints.alter_column("prompts", existing_type=sa.JSON, nullable=False)


def _add_reason_codes() -> None:
    """Derive the codes from the messages of 0.3.0, which had one kind of faulty transfer."""
    op.add_column("jobs", sa.Column("rejection_code", sa.Text))
    op.execute("UPDATE jobs SET rejection_code = 'transfer_interrupted' WHERE refusal IS NOT NULL")
    op.add_column("audit", sa.Column("code", sa.Text))
    op.execute(
        """
        UPDATE audit SET code = CASE
            WHEN action = 'set_aside' AND detail LIKE '%series_description does not match'
                THEN 'description_mismatch'
            WHEN action = 'set_aside' THEN 'not_a_slice'
            WHEN detail LIKE 'Its AI_HINT lies outside a scan%' THEN 'prompt_outside_scan'
            ELSE 'structure_set_unusable'
        END
        WHERE action IN ('set_aside', 'not_used')
        """
    )


def _relink_superseded_jobs() -> None:
    """Point `superseded_by` at the next remaining job, or at none, if it names a deleted job."""
    op.execute(
        """
        UPDATE jobs SET superseded_by = (
            SELECT later.id FROM jobs AS later
            WHERE later.number > jobs.number
                AND later.series_instance_uid = jobs.series_instance_uid
                AND COALESCE(later.route, '') = COALESCE(jobs.route, '')
                AND COALESCE(later.patient_id, '') = COALESCE(jobs.patient_id, '')
                AND later.supersedes IS NOT NULL
                AND NOT EXISTS (SELECT 1 FROM jobs AS other WHERE other.id = later.supersedes)
            ORDER BY later.number LIMIT 1
        )
        WHERE superseded_by IS NOT NULL
            AND NOT EXISTS (SELECT 1 FROM jobs AS other WHERE other.id = jobs.superseded_by)
        """
    )
