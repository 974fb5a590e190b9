// The application shell: routing, the alarm banner and the sign-in form.
import { fetchJson, pollUntilAborted } from "./api.js";
import { renderCasePage } from "./case.js";
import { createMemoisedRenderer, h, renderAlert, setChildren } from "./dom.js";
import { renderQualityPage } from "./quality.js";
import { endSession, getToken, resumeSession, startSession } from "./session.js";
import { renderSitePage } from "./site.js";
import { renderWorklistPage } from "./worklist.js";

const main = document.querySelector("main");
const signOutButton = document.getElementById("sign-out");
const showAlarms = createMemoisedRenderer(document.getElementById("alarms"), (alarms) => alarms.map(renderAlert));
let pageController = new AbortController();

/** Aborts the current page. Returns a new root and signal, so that a late response cannot alter the next page. */
function beginNavigation() {
  pageController.abort();
  pageController = new AbortController();
  const root = h("div");
  setChildren(main, root).focus();
  return [root, pageController.signal];
}

async function showPage() {
  const [root, signal] = beginNavigation();
  const [, name = "", id = ""] = location.hash.split("/");
  const pages = new Map([["cases", renderCasePage], ["quality", renderQualityPage], ["site", renderSitePage]]);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${name === "cases" ? "" : name}` ? "page" : null;
  }
  signOutButton.hidden = false;
  pollUntilAborted(signal, 3, async () => {
    const alerts = await fetchJson("/attention", { signal });
    showAlarms(alerts.filter((alert) => alert.level === "alarm"));
    root.dispatchEvent(new CustomEvent("alerts", { detail: alerts }));
  });
  try {
    await (pages.get(name) ?? renderWorklistPage)(root, signal, id.replace(/\W/g, ""));
  } catch (error) {
    setChildren(root, renderAlert({ level: "alarm", title: "This cannot be shown.", advice: error.message }));
  }
}

function showSignInForm(message, level = "info") {
  const [root] = beginNavigation();
  signOutButton.hidden = true;
  showAlarms([]);
  setChildren(document.getElementById("toast"));
  const keyInput = h("input", { id: "key", type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const onsubmit = async (event) => {
    event.preventDefault();
    if (await startSession(keyInput.value)) await showPage();
    else showSignInForm("That key is wrong.", "alarm");
  };
  setChildren(root, h("form", { class: "card sign-in", onsubmit },
    h("h1", {}, "Sign in"),
    message && renderAlert({ level, title: message }),
    h("label", { for: "key" }, "API key"), keyInput,
    h("button", { class: "primary" }, "Sign in"),
    h("small", {}, "Ask your administrator for a key. If none is configured, it is in the file "
      + "api-key in the service's data directory.")));
  keyInput.focus();
}

/** Shows the page of the current address, after signing in with its link token if it has one. */
async function openLocation() {
  const linkToken = location.hash.match(/^#token=([\w-]+)/)?.[1];
  if (linkToken) history.replaceState(null, "", "#/");
  try {
    if ((linkToken && await startSession(linkToken)) || getToken() || await resumeSession()) showPage();
    else showSignInForm(linkToken && "That link has been used, or has expired.");
  } catch (error) {
    showSignInForm(error.message, "alarm");
  }
}

signOutButton.addEventListener("click", () => endSession());
addEventListener("sessionend", (event) => showSignInForm(event.detail));
addEventListener("hashchange", openLocation);
openLocation();
