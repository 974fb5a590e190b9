// This tab's session. The key is only exchanged for a token, and is never stored.
// The token is in memory, and in session storage only from an unload to the next load.

const STORAGE_KEY = "unloaded-session";
const MAX_RENEWAL_INTERVAL_MS = 30_000;
const CHECK_INTERVAL_MS = 250;
let session = null;

export const getToken = () => session?.token;

/** `path` is resolved against the page, which a proxy may serve under a prefix. */
export function sendRequest(path, token, { headers = {}, ...options } = {}) {
  const ownHeaders = { Authorization: `Bearer ${token}`, "X-Requested-With": "oncontour" };
  return fetch(`.${path}`, { ...options, headers: { ...headers, ...ownHeaders } }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The service does not answer.");
  });
}

/** Exchanges a key, a link's token or a session's token. Resolves to whether it was valid. */
export async function startSession(credential) {
  const response = await sendRequest("/session", credential, { method: "POST" });
  if (response.status === 401) return false;
  if (!response.ok) throw new Error(`Signing in failed with HTTP status ${response.status}.`);
  const { token, idle_timeout_seconds } = await response.json();
  const now = Date.now();
  session = { token, timeoutMs: idle_timeout_seconds * 1000, inputAt: now, renewedAt: now };
  return true;
}

/** Continues the session after a reload. A tab that the browser has restored must sign in. */
export async function resumeSession() {
  const token = sessionStorage.getItem(STORAGE_KEY);
  sessionStorage.clear();
  const isRestored = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
  if (token && isRestored) await sendRequest("/session", token, { method: "DELETE" });
  return Boolean(token) && !isRestored && startSession(token);
}

/** A failure is ignored: the page is cleared regardless, and the service has its own timeout. */
function notifyService(method, path = "/session") {
  sendRequest(path, session.token, { method, keepalive: true }).catch(() => {});
}

function discardSession(reason) {
  session = null;
  dispatchEvent(new CustomEvent("sessionend", { detail: reason }));
}

/** Ends the session here and in the service. The sign-in form shows `reason`. */
export function endSession(reason) {
  if (!session) return;
  notifyService("DELETE");
  discardSession(reason);
}

/** Uses the wall clock, which unlike a timer also advances while the computer sleeps. */
function checkIdleTimeout() {
  if (!session) return;
  const now = Date.now();
  const renewalIntervalMs = Math.min(MAX_RENEWAL_INTERVAL_MS, session.timeoutMs / 4);
  if (now - session.inputAt >= session.timeoutMs) {
    endSession("You were signed out after a period without input.");
  } else if (session.inputAt > session.renewedAt && now - session.renewedAt >= renewalIntervalMs) {
    session.renewedAt = now;
    notifyService("PUT");
  }
}

for (const type of ["pointerdown", "keydown", "wheel", "drop"]) {
  addEventListener(type, () => {
    checkIdleTimeout();
    if (session) session.inputAt = Date.now();
  }, { capture: true, passive: true });
}
setInterval(checkIdleTimeout, CHECK_INTERVAL_MS);
document.addEventListener("visibilitychange", checkIdleTimeout);
addEventListener("pagehide", () => {
  if (!session) return;
  sessionStorage.setItem(STORAGE_KEY, session.token);
  notifyService("POST", "/session/unload");
  discardSession();
});
