// The case page: one job's viewer, details and actions.
import { downloadFile, fetchJson, pollUntilAborted } from "./api.js";
import { createMemoisedRenderer, h, renderAlert, renderCard, renderSelect, setChildren, showToast } from "./dom.js";
import { renderAgreement, renderJobRecord, renderLesions } from "./job-details.js";
import { renderViewer } from "./viewer.js";
import * as format from "./format.js";

function renderRatingForm(job, refreshJob) {
  const rating = renderSelect("Rating", { "": "Choose…", ...format.RATING_LABELS });
  const comment = h("textarea", { rows: 2, maxlength: 1000, "aria-label": "Comment", placeholder: "Comment" },
    job.comment);
  Object.assign(rating, { value: job.rating ?? "", required: true });
  const onsubmit = async (event) => {
    event.preventDefault();
    const body = JSON.stringify({ rating: rating.value, comment: comment.value });
    await fetchJson(`/jobs/${job.id}/rating`, { method: "PUT", body });
    showToast("The rating is saved.");
    await refreshJob();
  };
  return renderCard("Your rating", h("form", { onsubmit }, rating, comment, h("button", {}, "Save rating")));
}

function renderSupersessionAlert(job) {
  if (!job.superseded_by) {
    return job.supersedes && job.has_rtstruct && renderAlert({ level: "info", title: "This result supersedes another.",
      advice: "If the earlier structure set has been imported, delete it in the planning system." });
  }
  const link = h("a", { href: `#/cases/${job.superseded_by}` }, "Open the result that stands");
  const recipients = format.listRecipients(job);
  if (recipients.length) {
    return renderAlert({ level: "alarm", title: "This result is superseded: delete it in the planning system.",
      advice: [`It was delivered to ${recipients.join(", ")}. `, link] });
  }
  if (job.near && !job.supersedes && job.status !== "contoured") {
    return renderAlert({ level: "warning", title: "The hint gave no contour, so the earlier result stands.",
      advice: link });
  }
  return renderAlert({ level: "warning", title: "This result is superseded.",
    advice: [job.has_rtstruct && "If it has been imported, delete it in the planning system. ", link] });
}

export async function renderCasePage(root, signal, id) {
  const path = `/jobs/${id}`;
  const [header, images, details, rating] = [h("div"), h("div"), h("div"), h("div")];
  let job, showRoi = () => {};

  async function rerunJob(near) {
    const deliveryCount = job.deliveries.length;
    if (deliveryCount && !confirm("The new result will go to the planning system, and supersede this one.")) return;
    location.hash = `#/cases/${(await fetchJson(`${path}/reruns`, { method: "POST", query: { near } })).id}`;
  }
  async function resendResult() {
    await fetchJson(`${path}/deliveries`, { method: "POST" });
    showToast("The result is being sent again.");
  }
  const updateHeader = createMemoisedRenderer(header, () => [
    h("div", { class: "bar" },
      h("div", {}, h("h1", {}, format.formatPatientName(job)),
        h("span", { class: "soft" },
          [job.patient_id, job.description, job.scan?.modality].filter(Boolean).join(" · "))),
      format.renderStatusBadge(job.status), format.renderStatusBadge(job.qa?.verdict), h("span", { class: "grow" }),
      job.near && job.has_images && job.ended_at && !job.superseded_by
        && h("button", { onclick: () => rerunJob() }, "Run without the hint"),
      job.has_rtstruct && job.deliveries.length > 0 && !job.superseded_by
        && h("button", { onclick: resendResult }, "Resend"),
      job.has_rtstruct && h("button", { onclick: () => downloadFile(`${path}/rtstruct`, `${id}-rtstruct.dcm`) },
        "Download RTSTRUCT")),
    renderSupersessionAlert(job),
  ]);
  const updateDetails = createMemoisedRenderer(details, () =>
    [renderLesions(job, (name) => showRoi(name)), renderAgreement(job), renderJobRecord(job)]);
  const updateRating = createMemoisedRenderer(rating, () => job.qa && renderRatingForm(job, refreshJob));
  const updateImages = createMemoisedRenderer(images, () => {
    if (!job.qa) return renderCard(format.STATUS_LABELS[job.status],
      h("p", {}, job.message ?? "This page follows the job."));
    const element = h("div", {}, h("p", { class: "soft" }, "Opening the scan…"));
    renderViewer(element, signal, job, rerunJob).then(
      (showRoiByName) => { showRoi = showRoiByName; },
      (error) => setChildren(element,
        renderAlert({ level: "warning", title: "The scan cannot be shown.", advice: error.message })));
    return element;
  });

  async function refreshJob() {
    job = await fetchJson(path, { signal });
    updateHeader([job.status, job.patient_name, job.supersedes, job.superseded_by, job.has_images,
      format.listRecipients(job)]);
    updateDetails(job);
    updateRating(job.status);
    updateImages([job.status, job.has_images, job.superseded_by, job.approval?.received_at]);
  }
  await refreshJob();
  setChildren(root, header, h("div", { class: "case" }, images, h("aside", {}, details, rating)));
  pollUntilAborted(signal, 1.5, refreshJob);
}
