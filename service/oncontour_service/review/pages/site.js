// Routes, workers and models.
import { fetchJson } from "./api.js";
import { h, renderCard, renderTable, setChildren } from "./dom.js";
import { renderBadge } from "./format.js";

const renderMarkdownNode = (node) =>
  (typeof node === "string" ? node : h(node.tag, {}, node.children.map(renderMarkdownNode)));

function renderDestination(route, { ae_title, host, port }) {
  const outcome = h("span", { role: "status" });
  const onclick = async () => {
    setChildren(outcome, "Calling…");
    const query = { route: route.called_ae_title, destination: ae_title };
    const { error } = await fetchJson("/routes/echo", { method: "POST", query });
    setChildren(outcome, error ? [renderBadge("alarm", "No answer"), " ", error] : renderBadge("good", "Answered"));
  };
  return h("p", {}, h("button", { onclick, "aria-label": `C-ECHO ${ae_title}` }, "C-ECHO"),
    ` ${ae_title} at ${host}:${port} `, outcome);
}

function renderModelChange({ route, acknowledged, installed }) {
  const status = h("p", { role: "status" });
  const onclick = async () => {
    await fetchJson("/routes/acknowledge", { method: "POST", query: { route, model_sha256: installed.sha256 } });
    setChildren(status, renderBadge("good", "Acknowledged"));
  };
  return setChildren(status, renderBadge("alarm", "Changed"),
    ` from ${acknowledged.name} ${acknowledged.version} (${acknowledged.sha256.slice(0, 12)}) `,
    h("button", { onclick, "aria-label": `Acknowledge the model of ${route}` }, "Acknowledge"));
}

async function renderModelCard({ name, version, sha256, licence, task, default: isDefault }, signal) {
  const cardTree = await fetchJson(`/models/${encodeURIComponent(name)}/card`, { signal });
  return renderCard([`${name} ${version} `, isDefault && renderBadge("info", "Default")],
    `Draws ${task.structures.join(", ")} on ${task.site} ${task.modality}. Licence: ${licence}.`,
    h("small", {}, `SHA-256 ${sha256}`),
    h("details", {}, h("summary", {}, "Model card"), renderMarkdownNode(cardTree)));
}

export async function renderSitePage(root, signal) {
  const [routes, workers, models, changes] = await Promise.all(
    ["/routes", "/workers", "/models", "/routes/model-changes"].map((path) => fetchJson(path, { signal })));
  setChildren(root,
    h("div", { class: "bar" }, h("h1", {}, "Models and routes")),
    renderCard("Routes", renderTable(["Called AE title", "Model", "Series", "Results go to"], routes.map((route) => [
      route.called_ae_title,
      [route.model, h("small", {}, route.model_sha256 ? `Pinned to ${route.model_sha256.slice(0, 12)}` : "Not pinned"),
        changes.filter((change) => change.route === route.called_ae_title).map(renderModelChange)],
      route.series_description ?? "All",
      route.send_to.length ? route.send_to.map((destination) => renderDestination(route, destination))
        : "Nowhere: they stay here"]))),
    renderCard("Workers", workers.length
      ? renderTable(["Worker", "Machine", "Device"],
        workers.map((worker) => [worker.id.slice(0, 8), worker.host, worker.device]))
      : "None is alive."),
    await Promise.all(models.map((model) => renderModelCard(model, signal))));
}
