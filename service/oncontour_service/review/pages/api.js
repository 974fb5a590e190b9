// The HTTP API client.
import { h, withErrorToast } from "./dom.js";
import { endSession, getToken, sendRequest } from "./session.js";

/** Sends an authenticated request. Throws the problem's `detail`, or an AbortError without a session. */
export async function callApi(path, { query = {}, ...options } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const token = getToken();
  const response = token && await sendRequest(`${path}?${search}`, token, options);
  if (!response || response.status === 401) {
    if (token === getToken()) endSession("Your session has ended.");
    throw new DOMException("There is no session.", "AbortError");
  }
  if (!response.ok) {
    // A proxy's own errors, such as 413 and 502, are not problem documents.
    const problem = await response.json().catch(() => ({}));
    throw new Error(problem.detail ?? `The request failed with HTTP status ${response.status}.`);
  }
  return response;
}

export const fetchJson = async (path, options) => (await callApi(path, options)).json();

export async function downloadFile(path, filename) {
  const href = URL.createObjectURL(await (await callApi(path)).blob());
  h("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** Runs `action` now and at every interval while the tab is visible, until `signal` aborts. */
export async function pollUntilAborted(signal, intervalSeconds, action) {
  while (!signal.aborted) {
    if (!document.hidden) await withErrorToast(action)();
    await new Promise((resolve) => setTimeout(resolve, intervalSeconds * 1000));
  }
}
