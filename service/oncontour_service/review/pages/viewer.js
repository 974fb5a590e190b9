// Three views that share a cursor, a window and a zoom.
import { fetchJson } from "./api.js";
import { h, renderAlert, renderSelect, setChildren } from "./dom.js";
import { Pane } from "./pane.js";

const WINDOWS = {
  CT: { Lung: [-1350, 150], "Soft tissue": [-160, 240], Bone: [-500, 1300] },
  MR: { Standard: [0, 1000], Brighter: [0, 600], Darker: [0, 1500] },
};

const formatPoint = (point, separator) => point.map((mm) => mm.toFixed(1)).join(separator);

/** Renders into `root`. Resolves to a function that moves the cursor to the ROI with a given name. */
export async function renderViewer(root, signal, job, rerunJob) {
  const path = `/jobs/${job.id}/views`;
  const { views, overlays } = await fetchJson(path, { signal });
  const windows = WINDOWS[job.scan.modality];
  const status = h("span", { class: "grow soft" });
  const showHintButton = h("button",
    { hidden: true, onclick: () => viewerState.moveCursor(viewerState.hint, { centred: true }) },
    "Show the point");
  const rerunButton = h("button",
    { class: "primary", disabled: true, hidden: !job.has_images || Boolean(job.superseded_by),
    onclick: () => rerunJob(formatPoint(viewerState.hint, ",")) }, "Run again at this point");
  const viewerState = {
    overlays, hint: null, showsContours: true, zoom: 1, window: Object.values(windows)[0],
    moveCursor(cursor, { picked = false, centred = false } = {}) {
      // Scrolling moves the cursor, so the hint is stored separately.
      if (picked && !rerunButton.hidden) viewerState.hint = cursor;
      rerunButton.disabled = showHintButton.hidden = !viewerState.hint;
      setChildren(status, `Cursor: ${formatPoint(cursor, ", ")} mm`, viewerState.hint
        ? h("span", { class: "key hint" }, `Chosen point: ${formatPoint(viewerState.hint, ", ")} mm`)
        : !rerunButton.hidden && ". Click on the tumour to run again with that hint.");
      updateState(centred ? { cursor, zoomCentre: cursor } : { cursor });
    },
  };
  const panes = Object.entries(views).map(
    ([plane, view]) => new Pane(plane, view, job.has_images && path, signal, viewerState));
  function updateState(values) {
    Object.assign(viewerState, values);
    for (const pane of panes) pane.draw();
  }
  const presetButtons = Object.entries(windows).map(([name, window], index) =>
    h("button", { "aria-pressed": String(index === 0), onclick: () => {
      presetButtons.forEach((button, otherIndex) => { button.ariaPressed = otherIndex === index; });
      updateState({ window });
    } }, name));
  const contoursButton = h("button", { "aria-pressed": "true", onclick: () => {
    updateState({ showsContours: !viewerState.showsContours });
    contoursButton.ariaPressed = viewerState.showsContours;
  } }, "Contours");
  setChildren(root,
    !job.has_images && renderAlert({ level: "info", title: "The images have been erased.",
      advice: "The contours remain." }),
    overlays.filter((overlay) => overlay.omitted_planes.length).map((overlay) => renderAlert({ level: "warning",
      title: `${overlay.name} is not drawn in these views: ${overlay.omitted_planes.join(", ")}.`,
      advice: "It has too many points. Review it in the planning system." })),
    h("div", { class: "bar" }, presetButtons,
      renderSelect("Zoom", { 1: "Whole scan", 2: "Zoom 2×", 4: "Zoom 4×" },
        (event) => updateState({ zoom: Number(event.target.value), zoomCentre: viewerState.cursor })),
      contoursButton, h("span", { class: "grow" }), h("span", { class: "key" }, "Automatic"),
      job.approval && h("span", { class: "key approved" }, "Approved")),
    h("div", { class: "panes" }, panes.map((pane) => pane.element)),
    h("div", { class: "bar" }, status, showHintButton, rerunButton),
    h("small", {}, "Wheel, ↑ ↓ or Page Up and Down: scroll. Shift and an arrow: move the cursor. Enter: choose its point."));
  const { slices } = panes[0];
  const volumeCentre = slices.indexToPatient(slices.count >> 1, slices.columns / 2, slices.rows / 2);
  const showRoi = (overlay) => viewerState.moveCursor(overlay?.focus_mm ?? volumeCentre, { centred: true });
  showRoi(overlays[0]);
  return (name) => showRoi(overlays.find((overlay) => overlay.name === name));
}
