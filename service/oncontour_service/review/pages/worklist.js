// The worklist page: jobs with filters and pagination, alerts, and zip upload.
import { fetchJson, pollUntilAborted } from "./api.js";
import {
  createMemoisedRenderer, h, renderAlert, renderSelect, renderTable, setChildren, showToast, withErrorToast,
} from "./dom.js";
import * as format from "./format.js";

const PAGE_SIZE = 50;
const COLUMN_HEADERS = ["Patient", "Series", "Outcome", "QA", "Received", "Time", "Delivery", "Agreement"];

const renderJobRow = (job) => [
  [h("a", { href: `#/cases/${job.id}` }, format.formatPatientName(job)), h("small", {}, job.patient_id)],
  [job.description, h("small", {}, [job.scan?.modality, job.route ?? "Upload"].filter(Boolean).join(" · "))],
  [format.renderStatusBadge(job.status), renderOutcome(job)],
  format.renderStatusBadge(job.qa?.verdict),
  format.formatDateTime(job.created_at),
  job.timing.total && `${job.timing.total.toFixed(1)} s`,
  format.listLatestDeliveries(job).map((delivery) =>
    [format.renderDeliveryStatus(delivery), h("small", {}, delivery.ae_title)]),
  [job.approval && `Dice ${job.approval.dice.toFixed(2)}`, h("small", {}, format.RATING_LABELS[job.rating])],
];

function renderOutcome(job) {
  if (!job.superseded_by) return h("small", {}, summariseLesions(job));
  if (!format.listRecipients(job).length) return h("small", {}, "Superseded");
  return h("small", { class: "action-required" }, "Superseded: delete it in the planning system");
}

function summariseLesions({ structures: [first, ...others], message }) {
  if (!first) return message?.split(". ")[0].slice(0, 80);
  return `${first.side}, ${first.volume_cc.toFixed(1)} cc${others.length ? `, and ${others.length} more` : ""}`;
}

export function renderWorklistPage(root, signal) {
  const jobFilter = { limit: PAGE_SIZE };
  const pageCursors = [];
  let nextCursor, latestRequestId = 0;
  const list = h("div", { class: "card worklist" });
  const updateList = createMemoisedRenderer(list, (jobs) => jobs.length
    ? renderTable(COLUMN_HEADERS, jobs.map(renderJobRow))
    : h("p", { class: "soft" }, "No scan to show. Drop a zip here, or export a series to the DICOM node."));

  async function refreshJobs() {
    const requestId = ++latestRequestId;
    const page = await fetchJson("/jobs", { query: { ...jobFilter, before: pageCursors.at(-1) }, signal });
    if (requestId !== latestRequestId) return;
    updateList(page.jobs);
    nextCursor = page.next;
    olderButton.disabled = !nextCursor;
    newerButton.disabled = !pageCursors.length;
  }
  const createFilterHandler = (name) => (event) => {
    jobFilter[name] = event.target.value;
    pageCursors.length = 0;
    return refreshJobs();
  };
  const olderButton = h("button", { onclick: () => { pageCursors.push(nextCursor); return refreshJobs(); } }, "Older");
  const newerButton = h("button", { onclick: () => { pageCursors.pop(); return refreshJobs(); } }, "Newer");

  const uploadFiles = withErrorToast(async (files) => {
    for (const file of [...files]) {
      showToast(`Sending ${file.name}…`);
      const headers = { Prefer: "respond-async", "Content-Type": "application/zip" };
      await fetchJson("/segment", { method: "POST", body: file, headers });
      showToast(`${file.name} is queued.`);
    }
    fileInput.value = "";
    await refreshJobs();
  });
  const fileInput = h("input", { type: "file", accept: ".zip", multiple: true, hidden: true,
    onchange: () => uploadFiles(fileInput.files) });
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") uploadFiles(event.dataTransfer.files);
    }, { signal });
  }

  const alertList = h("div", { "aria-live": "polite" });
  const updateAlerts = createMemoisedRenderer(alertList, (alerts) =>
    alerts.filter((alert) => alert.level !== "alarm").map(
    (alert) => renderAlert({ ...alert,
      advice: `${alert.advice}${alert.at ? ` (${format.formatDateTime(alert.at)})` : ""}` })));
  root.addEventListener("alerts", (event) => updateAlerts(event.detail));
  setChildren(root,
    h("div", { class: "bar" }, h("h1", { class: "grow" }, "Worklist"), fileInput,
      h("button", { class: "primary", onclick: () => fileInput.click() }, "Contour a zip…")),
    alertList,
    h("div", { class: "bar" },
      h("input", { type: "search", class: "grow", maxlength: 256, "aria-label": "Search",
        placeholder: "Patient's name or ID, or series", oninput: createFilterHandler("search") }),
      renderSelect("Outcome", { "": "Any outcome", ...format.STATUS_LABELS }, createFilterHandler("status")),
      renderSelect("QA verdict", { "": "Any QA verdict", ...format.VERDICT_LABELS }, createFilterHandler("verdict")),
      renderSelect("Delivery", { "": "Any delivery", ...format.DELIVERY_LABELS }, createFilterHandler("delivery"))),
    list, h("div", { class: "bar" }, newerButton, olderButton));
  pollUntilAborted(signal, 2, refreshJobs);
}
