"""Rows of earlier schema revisions, after the migrations."""

from sqlalchemy import URL, MetaData, create_engine, make_url, select

from oncontour_core.imaging.prompts import LocationPrompt
from oncontour_core.jobs import audit, deliveries, prompts, queries, tables, transitions
from oncontour_core.jobs.database import migrate_schema
from oncontour_core.jobs.queries import JobFilter
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store

SCAN = {
    "patient_id": "P-7",
    "patient_name": "Größe^Anna",
    "study_instance_uid": "1.2",
    "series_instance_uid": "1.2.3",
    "description": "Thorax",
    "modality": "CT",
    "shape_zyx": [3, 4, 5],
    "spacing_zyx_mm": [3, 1, 1],
    "set_aside": {},
}
QA = {"verdict": "check", "reasons": [], "dropped": []}
JOB = {"source": "c-store", "sender": "CT", "route": "R", "model_name": "lung-ct", "revision": 1}
JOB |= {"attempt": 1, "due_at": 0, "created_at": 1, "has_rtstruct": True, "has_images": True}
REPORT = {"status": "contoured", "scan": SCAN, "qa": QA}
ROWS = [
    ("jobs", JOB | {"id": "a", "status": "contoured", "patient_id": "P-7", "report": REPORT}),
    ("jobs", JOB | {"id": "b", "status": "refused", "report": {"status": "refused", "scan": None}}),
    ("jobs", JOB | {"id": "c", "status": "queued"}),
    (
        "deliveries",
        {"job_id": "a", "ae_title": "T", "status": "pending", "attempts": 2, "due_at": 0},
    ),
    (
        "arrivals",
        {
            "id": "d",
            "route": "R",
            "series_instance_uid": "1",
            "source": "c-store",
            "sender": "CT",
            "clean": True,
        },
    ),
    ("workers", {"id": "w", "device": "cpu", "alive_until": 5}),
    ("audit", {"at": 1, "actor": "CT", "action": "sent", "job_id": "a", "detail": ""}),
]


def create_test_engine(data_dir, url):
    (data_dir / "database").mkdir()
    return create_engine(
        make_url(url).set(drivername="postgresql+psycopg")
        if url
        else URL.create("sqlite", database=str(data_dir / "database" / "jobs.db"))
    )


def test_migration_from_0001_keeps_every_row(tmp_path, new_database):
    url = new_database()
    engine = create_test_engine(tmp_path, url)
    old_metadata = MetaData()
    with engine.begin() as connection:
        migrate_schema(connection, "0001")
        old_metadata.reflect(connection, only=list(dict(ROWS)))
        for name, row in ROWS:
            connection.execute(old_metadata.tables[name].insert().values(row))

    def read_rows():
        with engine.connect() as connection:
            return [
                connection.execute(select(table).order_by(table.c[0])).all()
                for table in old_metadata.sorted_tables
            ]

    before = read_rows()
    store = Store.open(StoreSettings(data_dir=tmp_path, database_url=url))
    assert read_rows() == before
    (job,) = queries.build_jobs(
        store, queries.list_rows(store, JobFilter(search="GRÖSSE p-7", verdict="check"))
    )
    assert (job.id, job.patient_name, job.deliveries[0].attempts) == ("a", "Größe^Anna", 2)
    assert deliveries.list_due_deliveries(store)[0].job_id == "a"
    assert transitions.claim_job(store, "c", lease_seconds=1).prompts == ()
    for opened_engine in (engine, store.engine):
        opened_engine.dispose()


def open_upgraded_store(data_dir, url, **rows_by_table):
    """Insert rows at revision 0002, which is that of 0.3.0, and open the store."""
    engine, metadata = create_test_engine(data_dir, url), MetaData()
    with engine.begin() as connection:
        migrate_schema(connection, "0002")
        metadata.reflect(connection, only=list(rows_by_table))
        for name, rows in rows_by_table.items():
            for row in rows:
                connection.execute(metadata.tables[name].insert().values(row))
    engine.dispose()
    return Store.open(StoreSettings(data_dir=data_dir, database_url=url))


def test_migration_relinks_jobs_superseded_by_a_deleted_job(tmp_path, new_database):
    links = {"a": (None, "deleted"), "b": ("deleted", "c"), "c": ("b", "also deleted")}
    rows = [
        JOB
        | {"id": job_id, "status": "contoured", "series_instance_uid": "1.2"}
        | {"supersedes": supersedes, "superseded_by": superseded_by}
        for job_id, (supersedes, superseded_by) in links.items()
    ]
    with open_upgraded_store(tmp_path, new_database(), jobs=rows) as store:
        successors = [queries.find_row(store, job_id).superseded_by for job_id in links]
    assert successors == ["b", "c", None]


def test_migration_converts_series_hints_and_rejections(tmp_path, new_database):
    point_text, box_text = "36,-131,-402.5", "-1.23457,1e-05,0:4,5,6"
    point = LocationPrompt((36, -131, -402.5), (36, -131, -402.5))
    box = LocationPrompt((-1.23457, 1e-5, 0), (4, 5, 6))
    queued = JOB | {"status": "queued"}
    jobs = [
        queued | {"id": "a", "series_instance_uid": "1.2", "near": point_text},
        queued | {"id": "b", "near": box_text, "wanted_series": "Thorax", "any_model": True},
        queued | {"id": "c", "series_instance_uid": "1.3", "refusal": "Resend."},
    ]
    hints = [
        {"route": "R", "patient_id": patient_id, "frame_of_reference_uid": "1"}
        | {"near": near, "received_at": 2}
        for patient_id, near in (("A", point_text), ("B", box_text))
    ]
    with open_upgraded_store(tmp_path, new_database(), jobs=jobs, hints=hints) as store:
        rows = [queries.find_row(store, job_id) for job_id in "abc"]
        assert [row.prompts for row in rows] == [(point,), (box,), ()]
        assert [job.near for job in queries.build_jobs(store, rows)] == [point_text, box_text, None]
        assert [row.rejection_code for row in rows] == [None, None, "transfer_interrupted"]
        assert (rows[1].series_selector, rows[1].allow_model_fallback) == ("Thorax", True)
        assert rows[2].rejection_reason == "Resend."
        for patient_id, expected in (("A", point), ("B", box)):
            key = prompts.PromptKey("R", patient_id, "1")
            assert prompts.find_new_hint(store, key, None) == (expected,)
        with store.engine.connect() as connection:
            inputs = sorted(connection.execute(select(tables.job_inputs)))
        assert inputs == [("a", "planning", "1.2"), ("c", "planning", "1.3")]


def test_migration_derives_audit_codes_from_messages(tmp_path, new_database):
    codes = {
        ("set_aside", "1.2: the route's series_description does not match"): "description_mismatch",
        ("set_aside", "1.2: localiser"): "not_a_slice",
        ("not_used", "Its AI_HINT lies outside a scan that already has"): "prompt_outside_scan",
        ("not_used", "The structure set is damaged"): "structure_set_unusable",
        ("sent", "1.2"): None,
    }
    rows = [{"at": 1, "actor": "CT", "action": action, "detail": text} for action, text in codes]
    store = open_upgraded_store(tmp_path, new_database(), audit=rows)
    with store, store.engine.connect() as connection:
        entries = audit.list_entries(connection, job_id=None, before=None, limit=9)
    assert {(entry.action, entry.detail): entry.code for entry in entries} == codes
