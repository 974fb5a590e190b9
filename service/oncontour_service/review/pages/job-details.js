// The cards beside the viewer: lesions, agreement and the job's record.
import { h, renderAlert, renderCard, renderDefinitionList, renderTable } from "./dom.js";
import * as format from "./format.js";

export const renderLesions = (job, showRoi) => job.qa && renderCard("Lesions",
  job.structures.length
    ? renderTable(["ROI", "Side", "cc", "Confidence"], job.structures.map((lesion) => [
      h("button", { onclick: () => showRoi(lesion.name) }, lesion.name),
      lesion.side, lesion.volume_cc.toFixed(1), lesion.confidence.toFixed(2)]))
    : h("p", {}, "No lesion was found. That does not rule one out."),
  job.qa.reasons.map((reason) => renderAlert({ level: "warning", title: "Check", advice: reason.message })),
  job.qa.dropped.map((lesion) =>
    h("small", {}, `Left out: ${lesion.side}, ${lesion.volume_cc} cc (${lesion.reason})`)));

export const renderAgreement = ({ approval }) => approval
  && renderCard("Against the approved contour", renderDefinitionList([
  [approval.rois.join(" + "), `${approval.approved_cc.toFixed(1)} cc`],
  ["Dice", approval.dice.toFixed(2)],
  ["Surface Dice at 2 mm", approval.surface_dice_2mm.toFixed(2)],
  approval.hd95_mm !== null && ["HD95", `${approval.hd95_mm.toFixed(1)} mm`],
  ["Added path length", `${approval.added_path_length_mm.toFixed(0)} mm`],
  ["Volume difference", `${approval.volume_difference_cc.toFixed(1)} cc`],
]));

export const renderJobRecord = (job) => renderCard("Record", renderDefinitionList([
  ["Received", format.formatDateTime(job.created_at)],
  ["From", job.sender],
  ...format.listLatestDeliveries(job).map((delivery) => [`To ${delivery.ae_title}`,
    [format.renderDeliveryStatus(delivery), h("small", {}, delivery.error ?? delivery.warning)]]),
  (job.hint ?? job.near) && ["Hint", job.hint ?? job.near],
  job.supersedes && ["Supersedes", h("a", { href: `#/cases/${job.supersedes}` }, "an earlier job")],
  job.model && ["Model", [`${job.model.name} ${job.model.version}`,
    h("small", {}, `${job.model.sha256.slice(0, 12)}, ${job.model.runtime} ${job.model.precision}, ${job.model.device}`)]],
  job.timing.total && ["Time", [`${job.timing.total.toFixed(1)} s`, h("small", {},
    Object.entries(job.timing).filter(([stage]) => stage !== "total")
      .map(([stage, seconds]) => `${stage.replace("_", "-")} ${seconds.toFixed(2)}`).join(", "))]],
]));
