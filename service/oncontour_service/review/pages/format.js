// Display labels and formatting for API values.
import { h } from "./dom.js";

export const STATUS_LABELS = {
  queued: "Queued", running: "Running", contoured: "Contoured",
  nothing_found: "Nothing found", refused: "Refused", failed: "Failed",
};
export const VERDICT_LABELS = { pass: "QA passed", check: "QA: check" };
export const DELIVERY_LABELS = {
  waiting: "Waiting", pending: "Not yet delivered", delivered: "Delivered",
  superseded: "Superseded", nothing_to_send: "Nothing to send",
};
export const RATING_LABELS = {
  as_is: "Usable as it is", minor_edits: "Minor edits", major_edits: "Major edits",
  unusable: "Unusable",
};
const BADGE_CLASSES = {
  contoured: "good", pass: "good", delivered: "good", nothing_found: "info", check: "warning",
  pending: "warning", refused: "refused", failed: "alarm", nothing_to_send: "alarm",
};

export const renderBadge = (className, text) => h("span", { class: `tag ${className}` }, text);

export const renderStatusBadge = (value) =>
  value && renderBadge(BADGE_CLASSES[value] ?? "", { ...STATUS_LABELS, ...VERDICT_LABELS, ...DELIVERY_LABELS }[value]);

export const formatPatientName = (job) =>
  job.patient_name?.split("^").filter(Boolean).join(", ") || "Patient not known";

export const formatDateTime = (text) =>
  new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Returns the job's latest delivery to each destination. */
export const listLatestDeliveries = (job) =>
  [...new Map(job.deliveries.map((delivery) => [delivery.ae_title, delivery])).values()];

/** A destination that answered with a warning status may not have stored all of the result. */
export const renderDeliveryStatus = (delivery) =>
  delivery.warning ? renderBadge("warning", "Delivered with a warning") : renderStatusBadge(delivery.status);

/** The AE titles of the destinations that have stored the job's result. */
export const listRecipients = (job) =>
  [...new Set(job.deliveries.filter((delivery) => delivery.delivered_at).map((delivery) => delivery.ae_title))];
