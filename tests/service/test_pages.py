"""The review pages, in headless Chromium."""

import re
import time

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from sqlalchemy import insert

from oncontour_core.imaging.phantom.thorax import LESION_CENTRE_MM, scan_thorax, scanner_grid
from oncontour_core.imaging.phantom.writing import ct_slices, encode_file
from oncontour_core.imaging.prompts import parse_near
from oncontour_core.jobs import reviews, tables
from oncontour_core.jobs.records import Approval
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store
from oncontour_service.api_keys import read_key_file
from tests.support import scans
from tests.support.environment import find_program, wait_until
from tests.support.proxy import run_nginx
from tests.support.service import PlanningSystem, Service, make_route
from tests.support.structure_sets import make_approved_rtstruct

pytestmark = pytest.mark.needs("chromium")

MARKUP = "<img src=x onerror=alert(1)><b>\"Bold'"
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# The centroid of one colour's pixels, as fractions of the canvas, and a grey value next to it.
LOCATE_COLOUR_SCRIPT = """(canvas, colour) => {
  const { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  let x = 0, y = 0, n = 0;
  for (let i = 0; i < width * height; i++) {
    if (colour.some((value, c) => data[4 * i + c] !== value)) continue;
    x += i % width; y += i / width; n++;
  }
  const at = 4 * (Math.round(y / n + 7) * width + Math.round(x / n + 7));
  return n ? [x / n / width, y / n / height, data[at]] : null;
}"""
RED, GREEN, YELLOW = [255, 77, 77], [53, 208, 127], [224, 168, 0]


@pytest.fixture(scope="module")
def tps():
    return PlanningSystem()


@pytest.fixture(scope="module")
def service(tmp_path_factory, tps):
    with Service(
        tmp_path_factory.mktemp("pages"),
        routes=[make_route(port=tps.port)],
        http={"api_keys": {}},
        dicom={"max_retry_seconds": 0.3},
    ) as running:
        running.http.headers["Authorization"] = f"Bearer {read_key_file(running.data_directory)}"
        yield running


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=find_program("chromium"), args=CHROMIUM_FLAGS
        )


@pytest.fixture
def page(browser, service):
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line))
        page.on("request", lambda request: service.url in request.url or errors.append(request.url))
        page.goto(service.url)
        sign_in(page, read_key_file(service.data_directory))
        expect(page.get_by_role("heading", name="Worklist")).to_be_visible()
        yield page
        assert errors == []


def sign_in(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def locate_outline(page, plane, colour=RED):
    expect(page.locator(f".pane.{plane}")).to_have_attribute("aria-busy", "false")
    return page.get_by_label(f"{plane} view").evaluate(LOCATE_COLOUR_SCRIPT, colour)


def wait_until_revoked(service, authorization):
    wait_until(lambda: service.http.get("/jobs", headers=authorization).status_code == 401)


def test_link_signs_in_once_and_only_a_reload_keeps_the_session(browser, service):
    link = wait_until(lambda: re.search(r"http\S+#token=\S+", service.log.read_text()))[0]
    rejection_count = service.log.read_text().count("request_rejected")
    with browser.new_context() as context:
        page = context.new_page()
        worklist = page.get_by_role("heading", name="Worklist")
        page.goto(link)
        expect(worklist).to_be_visible()
        assert page.url == f"{service.url}/#/"
        with page.expect_request("**/attention?") as polled:
            page.reload()
        expect(worklist).to_be_visible()
        stored = page.evaluate("[sessionStorage.length, localStorage.length]")
        assert (stored, context.cookies()) == ([0, 0], [])

        page.goto("about:blank")
        page.go_back()  # as for a reopened tab, the browser restores the session storage
        expect(page.get_by_label("API key")).to_be_visible()
        wait_until_revoked(service, {"Authorization": polled.value.headers["authorization"]})
        page.goto(link)
        expect(page.get_by_text("That link has been used")).to_be_visible()
    assert service.log.read_text().count("request_rejected") == rejection_count


def test_input_renews_the_session_and_polling_does_not(page, service):
    page.clock.install()
    with page.expect_request("**/attention?") as polled:
        page.reload()
    renewals = []
    page.on("request", lambda request: request.method == "PUT" and renewals.append(request))
    worklist = page.get_by_role("heading", name="Worklist")
    page.clock.fast_forward("10:00")
    with page.expect_response(lambda response: response.request.method == "PUT") as renewed:
        worklist.click()
    assert renewed.value.status == 204
    with page.expect_response("**/attention?"):
        page.clock.fast_forward("10:00")
    expect(worklist).to_be_visible()
    page.clock.fast_forward("05:01")
    expect(page.get_by_text("without input")).to_be_visible()
    expect(worklist).to_be_hidden()
    assert len(renewals) == 1
    wait_until_revoked(service, {"Authorization": polled.value.headers["authorization"]})


@pytest.mark.needs("nginx")
@pytest.mark.parametrize(
    ("prefix", "directives"), [("/", ""), ("/contouring/", "proxy_set_header Host proxy.example;")]
)
def test_pages_work_behind_nginx(browser, service, tmp_path, prefix, directives):
    location = f"location {prefix} {{ proxy_pass {service.url}/; {directives} }}"
    with run_nginx(tmp_path, location) as url, browser.new_context() as context:
        assert httpx.get(f"{url}{prefix}jobs", trust_env=False).status_code in (401, 403)
        page = context.new_page()
        page.goto(url + prefix)
        sign_in(page, read_key_file(service.data_directory))
        for name, size, expected_text in (("a", 9, "a.zip is queued"), ("b", 2**21, "status 413")):
            file = {"name": f"{name}.zip", "mimeType": "application/zip", "buffer": bytes(size)}
            page.locator("input[type=file]").set_input_files(file)
            expect(page.get_by_text(expected_text)).to_be_visible()


def test_the_pages_need_the_key(page, service):
    response = httpx.get(service.url, trust_env=False)
    assert response.status_code == 401
    assert "default-src 'none'" in response.headers["content-security-policy"]
    with page.expect_request("**/session") as signed_out:
        page.get_by_role("button", name="Sign out").click()
    wait_until_revoked(service, {"Authorization": signed_out.value.headers["authorization"]})
    sign_in(page, "wrong")
    expect(page.get_by_text("That key is wrong.")).to_be_visible()


def test_a_dropped_prone_scan_is_outlined_on_the_lesions_side_and_run_again(page, service):
    slices = ct_slices(scan_thorax(scanner_grid("FFP", **scans.COARSE_GRID_OPTIONS)), "FFP")
    content = scans.encode_zip(scans.set_attributes(slices, PatientName=MARKUP)).hex()
    page.evaluate(
        """(hex) => {
          const dataTransfer = new DataTransfer();
          const bytes = Uint8Array.from(hex.match(/../g), (pair) => parseInt(pair, 16));
          dataTransfer.items.add(new File([bytes], "a.zip"));
          dispatchEvent(new DragEvent("drop", { dataTransfer }));
        }""",
        content,
    )
    page.get_by_role("link", name=MARKUP).press("Enter")
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    for plane, letters in (("axial", "RLA"), ("coronal", "RLH"), ("sagittal", "APH")):
        x, _, grey = locate_outline(page, plane)
        assert "".join(page.locator(f".pane.{plane} .side").all_inner_texts()) == letters
        assert x > 0.5 if plane == "sagittal" else x < 0.4  # behind the middle, and on the right
        assert grey > 200  # lung is about 90

    axial = page.get_by_label("axial view")
    axial.press("PageUp")
    assert locate_outline(page, "axial") is None
    axial.press("PageDown")
    x, y, lung_window = locate_outline(page, "axial")
    page.get_by_role("button", name="Soft tissue").press("Enter")
    assert locate_outline(page, "axial")[2] < lung_window - 50
    box = axial.bounding_box()
    axial.click(position={"x": x * box["width"], "y": y * box["height"]})
    assert locate_outline(page, "axial", YELLOW)[:2] == pytest.approx([x, y], abs=0.01)
    page.mouse.wheel(0, 100)
    for plane in ("axial", "coronal", "sagittal"):
        page.get_by_label(f"{plane} view").press("PageUp")
        assert locate_outline(page, plane, YELLOW) is None
    page.get_by_role("button", name="Run again at this point").click()
    expect(page.get_by_role("link", name="an earlier job")).to_be_visible()
    job = service.wait_for_series_job(slices, 2)
    assert np.linalg.norm(parse_near(job["hint"])[0].low_mm - LESION_CENTRE_MM) < 10

    page.get_by_label("Rating", exact=True).select_option("minor_edits")
    page.get_by_label("Comment").fill(MARKUP)
    page.get_by_role("button", name="Save rating").press("Enter")
    expect(page.get_by_text("The rating is saved.")).to_be_visible()
    assert [service.get_job(job["id"])[key] for key in ("rating", "comment")] == [
        "minor_edits",
        MARKUP,
    ]
    with page.expect_download() as download:
        page.get_by_role("button", name="Download RTSTRUCT").click()
    stored = service.http.get(f"/jobs/{job['id']}/rtstruct").content
    assert download.value.path().read_bytes() == stored


def test_alerts_show_remedies_and_destination_answers_c_echo(page, service, tps):
    slices = scans.make_thorax_slices(PatientName="Stuck^Result")
    service.send_c_store(slices)
    service.send_c_store(scans.make_thorax_slices(PatientName="Half^Sent")[:5], abort=True)
    assert service.associate(called_ae_title="TYPO").is_rejected
    for expected_text in ("cannot reach TPS", "Half^Sent", "series again", "It called TYPO"):
        expect(page.get_by_text(expected_text)).to_be_visible()
    page.get_by_label("Search").fill("nobody")
    expect(page.get_by_text("No scan to show")).to_be_visible()
    page.get_by_label("Search").fill("")
    page.get_by_label("Delivery").select_option("pending")
    expect(page.locator("tbody a")).to_have_text(["Stuck, Result"])

    page.get_by_role("link", name="Models and routes").press("Enter")
    page.get_by_text("Model card").click()
    expect(page.locator("details table").first).to_be_visible()
    expect(page.get_by_role("cell", name="cpu", exact=True)).to_be_visible()
    page.get_by_label("C-ECHO TPS").click()
    expect(page.get_by_text("No DICOM node answered")).to_be_visible()
    with tps.run_scp():
        page.get_by_label("C-ECHO TPS").click()
        expect(page.get_by_text("Answered", exact=True)).to_be_visible()
        tps.wait_for_rtstructs(slices)
        page.goto(f"{service.url}/#/cases/{service.wait_for_series_job(slices)['id']}")
        expect(page.get_by_text("Delivered", exact=True)).to_be_visible()
        page.get_by_role("button", name="Resend").click()
        first, second = tps.wait_for_rtstructs(slices, 2)
        assert first[1] == second[1]

    service.http.post(
        f"/jobs/{service.wait_for_series_job(slices)['id']}/reruns"
    ).raise_for_status()
    expect(page.get_by_text("superseded: delete it in the planning system")).to_be_visible()
    page.get_by_role("link", name="Worklist").click()
    expect(page.locator("tbody").get_by_text("delete it in the planning system")).to_have_count(1)


def insert_approvals(service, template, dice_values):
    """Insert scored cases directly, since inference for each would be slow."""
    job = {"status": "failed", "source": "http", "sender": "test", "model_name": "lung-ct"}
    job |= {"revision": 1, "attempt": 1, "due_at": 0, "created_at": time.time()}
    job |= {"has_rtstruct": False, "has_images": False}
    with (
        Store.open(StoreSettings(data_dir=service.data_directory)) as store,
        store.engine.begin() as connection,
    ):
        for index, dice in enumerate(dice_values):
            job_id = f"{index:032x}"
            connection.execute(insert(tables.jobs).values(id=job_id, **job))
            reviews.save_approval(
                connection, template.model_copy(update={"job_id": job_id, "dice": dice})
            )


def test_a_trend_that_leaves_its_limits_raises_a_banner_and_a_metric(page, service):
    def list_dice_alarm_values():
        lines = service.http.get("/metrics").text.splitlines()
        return [
            line[-3:]
            for line in lines
            if line.startswith("oncontour_quality_out") and '"dice"' in line
        ]

    slices = scans.make_thorax_slices(PatientName="=SUM(A1)")
    job_id = service.wait_for_job(service.submit_scan(slices))["id"]
    response = service.http.post(
        "/approvals", content=encode_file(make_approved_rtstruct(slices, shift_columns=6))
    )
    assert list_dice_alarm_values() == ["0.0"]
    insert_approvals(service, Approval.model_validate(response.json()[0]), [0.9] * 19 + [0.3] * 10)
    assert list_dice_alarm_values() == ["1.0"]
    expect(page.get_by_role("alert")).to_contain_text("has left its control limits: Dice")
    page.get_by_role("link", name="Quality").click()
    expect(page.locator("figure").first.locator("circle")).to_have_count(30)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    assert download.value.path().read_bytes().count(b",'=SUM(A1),") == 1
    page.locator("figure").first.locator("circle").first.click()
    assert locate_outline(page, "axial", GREEN)[0] > locate_outline(page, "axial")[0]
    assert page.url.endswith(job_id)
