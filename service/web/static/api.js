// Every request to the server. The key travels only in a header.

import { $, ask } from "./dom.js";
import { plain } from "./words.js";

const UNREACHABLE = "The server cannot be reached. Check that it is still running.";
let asking = null;

function headers() {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the server expects those of UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  return key ? { Authorization: `Bearer ${bytes}` } : {};
}

async function askForKey() {
  $("key-wrong").hidden = !sessionStorage.getItem("key");
  await ask("key-dialog");
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  asking = null;
}

/** Repeats `send` until it has the right key, and throws whatever else goes wrong. */
async function authorised(send) {
  for (;;) {
    const sent = headers();
    const response = await send(sent).catch((error) => {
      throw error.name === "AbortError" ? error : Object.assign(Error(UNREACHABLE), { status: 503 });
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { detail } = await response.json().catch(() => ({}));
      const message = plain(detail ?? `the server answered with error ${response.status}`);
      throw Object.assign(Error(message), { status: response.status });
    }
    if (sent.Authorization === headers().Authorization) await (asking ??= askForKey());
  }
}

export const call = (path, options) =>
  authorised((headers) => fetch(path, { ...options, headers }));

export const json = async (path, signal) => (await call(path, { signal })).json();

/** Unlike fetch, XMLHttpRequest tells how much has been sent. */
export const upload = (path, body, signal, onProgress) =>
  authorised((headers) => new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open("POST", path);
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    request.onload = () => resolve(new Response(request.response, { status: request.status }));
    request.onerror = () => reject(Error());
    request.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => request.abort());
    request.send(body);
  }));
