"""Hints, ratings, agreement with approved contours, and what the worklist shows and searches."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_BATCH_ROW_COUNT = 2000


def upgrade() -> None:
    for name in (
        "near",
        "patient_name",
        "description",
        "frame_of_reference_uid",
        "keywords",
        "verdict",
        "rating",
        "comment",
    ):
        op.add_column("jobs", sa.Column(name, sa.Text))
    op.add_column("jobs", sa.Column("any_model", sa.Boolean))
    _copy_from_reports()
    op.create_index("jobs_by_keywords", "jobs", ["number", "keywords"])
    op.create_index("jobs_by_verdict", "jobs", ["verdict", "number"])
    op.create_index("jobs_by_rating", "jobs", ["rating", "model_name"])
    op.create_index("jobs_by_route", "jobs", ["route", "number"])
    op.add_column("workers", sa.Column("host", sa.Text))
    op.create_table(
        "hints",
        sa.Column("route", sa.Text, primary_key=True),
        sa.Column("patient_id", sa.Text, primary_key=True),
        sa.Column("frame_of_reference_uid", sa.Text, primary_key=True),
        sa.Column("near", sa.Text, nullable=False),
        sa.Column("received_at", sa.Double, nullable=False),
    )
    op.create_table(
        "approvals",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("job_id", sa.Text, sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("received_at", sa.Double, nullable=False),
        sa.Column("sender", sa.Text, nullable=False),
        sa.Column("marked_approved", sa.Boolean, nullable=False),
        sa.Column("rois", sa.JSON, nullable=False),
        sa.Column("model_name", sa.Text, nullable=False),
        sa.Column("model_version", sa.Text, nullable=False),
        sa.Column("model_sha256", sa.Text, nullable=False),
        sa.Column("hinted", sa.Boolean, nullable=False),
        sa.Column("approved_cc", sa.Double, nullable=False),
        sa.Column("dice", sa.Double, nullable=False),
        sa.Column("surface_dice_2mm", sa.Double, nullable=False),
        sa.Column("hd95_mm", sa.Double),
        sa.Column("added_path_length_mm", sa.Double, nullable=False),
        sa.Column("volume_difference_cc", sa.Double, nullable=False),
        sa.UniqueConstraint("job_id", name="approvals_job"),
        sa.Index("approvals_by_model", "model_sha256", "hinted", "number"),
        sqlite_autoincrement=True,
    )


def _copy_from_reports() -> None:
    names = ("number", "patient_name", "description", "keywords", "verdict")
    jobs = sa.table("jobs", sa.column("report", sa.JSON), *map(sa.column, names))
    batch = sa.select(jobs.c.number, jobs.c.report).order_by(jobs.c.number).limit(_BATCH_ROW_COUNT)
    connection, last = op.get_bind(), 0
    while rows := connection.execute(batch.where(jobs.c.number > last)).all():
        last, changes = rows[-1].number, []
        for number, report in rows:
            if scan := report and report.get("scan"):
                texts = [
                    scan[key].replace("\0", "")[:128]
                    for key in ("patient_id", "patient_name", "description")
                ]
                changes.append(
                    {
                        "which": number,
                        "patient_name": texts[1],
                        "description": texts[2],
                        "keywords": " ".join(texts).casefold()[:500],
                        "verdict": (report.get("qa") or {}).get("verdict"),
                    }
                )
        if changes:
            connection.execute(jobs.update().where(jobs.c.number == sa.bindparam("which")), changes)
