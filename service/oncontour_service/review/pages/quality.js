// Agreement with approved contours, as a control chart for each measure and model version.
import { downloadFile, fetchJson } from "./api.js";
import { h, renderCard, renderTable, setChildren, svg } from "./dom.js";
import * as format from "./format.js";

const [WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN] = [420, 190, 44, 168, 10];

function renderChart({ title, points, centre, low, high, out_of_limits }) {
  if (!points.length) return null;
  const values = [...points.map((point) => point.value), centre, low, high].filter((value) => value !== null);
  const padding = (Math.max(...values) - Math.min(...values)) * 0.08 || 0.05;
  const [axisMin, axisMax] = [Math.min(...values) - padding, Math.max(...values) + padding];
  const indexToX = (index) => LEFT + ((index + 0.5) / points.length) * (WIDTH - LEFT - MARGIN);
  const valueToY = (value) => BOTTOM - ((value - axisMin) / (axisMax - axisMin)) * (BOTTOM - MARGIN);
  const renderLevelLine = (value, kind) =>
    value !== null && svg("line",
      { class: kind, x1: LEFT, x2: WIDTH - MARGIN, y1: valueToY(value), y2: valueToY(value) });
  const ticks = [0, 1, 2, 3].map((step) => axisMin + padding + (step / 3) * (axisMax - axisMin - 2 * padding));
  const formatDate = (point) => new Date(point.at).toLocaleDateString(undefined, { dateStyle: "medium" });
  return h("figure", {},
    h("figcaption", {}, title, " ", out_of_limits && format.renderBadge("alarm", "Out of limits")),
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "group", "aria-label": title },
      ticks.map((value) => [renderLevelLine(value, "grid"),
        svg("text", { x: LEFT - 6, y: valueToY(value) + 3, "text-anchor": "end" },
          value.toFixed(axisMax - axisMin > 20 ? 0 : 2))]),
      renderLevelLine(centre, "centre"), renderLevelLine(low, "limit"), renderLevelLine(high, "limit"),
      svg("polyline", { class: "trend",
        points: points.flatMap((point, index) =>
          (point.trend === null ? [] : [indexToX(index), valueToY(point.trend)])).join(" ") }),
      points.map((point, index) =>
        svg("a", { href: `#/cases/${point.job_id}`, tabindex: index < points.length - 3 ? -1 : 0 },
        svg("circle", { cx: indexToX(index), cy: valueToY(point.value), r: 3 }),
        svg("title", {}, `${point.value.toFixed(2)} on ${format.formatDateTime(point.at)}`))),
      svg("text", { x: LEFT, y: HEIGHT - 4 }, formatDate(points[0])),
      svg("text", { x: WIDTH - MARGIN, y: HEIGHT - 4, "text-anchor": "end" }, formatDate(points.at(-1)))));
}

export async function renderQualityPage(root, signal) {
  const { models, ratings, baseline_cases } = await fetchJson("/quality", { signal });
  setChildren(root,
    h("div", { class: "bar" }, h("h1", { class: "grow" }, "Quality"),
      h("button", { onclick: () => downloadFile("/quality.csv", "quality.csv") }, "Export CSV")),
    h("p", { class: "soft" }, "A dot is one scan's result against its approved contour. The blue line is the trend, and ",
      `the dashed lines are its present limits, which apply after a model's first ${baseline_cases} cases.`),
    !models.length && renderCard("No approved contour yet",
      "Send approved structure sets back to the DICOM node to fill this page."),
    models.map((model) => renderCard(`${model.name} ${model.version}${model.hinted ? ", with a hint" : ""}`,
      h("p", { class: "soft" }, `Cases: ${model.cases}. Hash ${model.sha256.slice(0, 12)}.`,
        model.cases < baseline_cases && ` Limits follow at ${baseline_cases} cases.`),
      h("div", { class: "charts" }, model.charts.map(renderChart)))),
    Object.keys(ratings).length > 0
      && renderCard("Ratings", renderTable(["Model", ...Object.values(format.RATING_LABELS)],
      Object.entries(ratings).map(([name, counts]) =>
        [name, ...Object.keys(format.RATING_LABELS).map((key) => counts[key] ?? 0)]))));
}
