// DOM construction. Data becomes only text nodes and attribute values, never markup.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), withErrorToast(value));
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return setChildren(element, children);
}

/** Replaces the children of `element`. Nested arrays are flattened, and falsy values except 0 dropped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Hyperscript: creates an HTML element. An `on…` attribute adds an event listener. */
export const h = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const renderCard = (title, ...children) =>
  h("section", { class: "card" }, h("h2", {}, title), children);

export const renderTable = (headers, rows) =>
  h("table", {},
    h("thead", {}, h("tr", {}, headers.map((header) => h("th", { scope: "col" }, header)))),
    h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map((cell) => h("td", {}, cell))))));

export const renderDefinitionList = (pairs) =>
  h("dl", {}, pairs.filter(Boolean).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));

export const renderSelect = (label, options, onchange) =>
  h("select", { "aria-label": label, onchange: onchange ?? (() => {}) },
    Object.entries(options).map(([value, text]) => h("option", { value }, text)));

export const renderAlert = ({ level, title, advice }) =>
  h("div", { class: `notice ${level}` }, h("strong", {}, title), advice);

let toastTimer;

export function showToast(text) {
  const element = setChildren(document.getElementById("toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setChildren(element), 10000);
}

/** Wraps `action` so that an error, other than an AbortError, is shown as a toast. */
export const withErrorToast = (action) => async (...args) => {
  try {
    await action(...args);
  } catch (error) {
    if (error.name !== "AbortError") showToast(error.message);
  }
};

/** Returns a function that re-renders `element` when its argument changes, and restores the focused link. */
export function createMemoisedRenderer(element, render) {
  let renderedJson;
  return (data) => {
    const text = JSON.stringify(data);
    if (text === renderedJson) return;
    renderedJson = text;
    const href = element.contains(document.activeElement) && document.activeElement.href;
    setChildren(element, render(data));
    if (href) [...element.querySelectorAll("a")].find((link) => link.href === href)?.focus();
  };
}
