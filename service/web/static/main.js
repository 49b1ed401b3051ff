// Shows the view that the address names: #job=ID&image=N, or none for the start.

import { $, report, say, show } from "./dom.js";
import { showJob } from "./job.js";
import { listJobs } from "./list.js";
import { loadModels, search } from "./search.js";

let view = new AbortController();

/** Ends whatever the last view was doing. */
function leave() {
  view.abort();
  view = new AbortController();
  say("problem", "");
  return view.signal;
}

async function showHome(signal) {
  document.title = "skewbox";
  show("home");
  await loadModels();
  await listJobs(signal);
}

/** Runs a view, and falls back to the start if it fails or is cancelled. */
function enter(run) {
  const signal = leave();
  run(signal).catch((error) => {
    if (signal.aborted) return;
    report(error);
    if (run === showHome) return;
    // A passing fault keeps the address, so that a reload comes back here.
    if (!(error.status >= 500)) history.replaceState(null, "", "#");
    showHome(signal).catch(report);
  });
}

const start = (files, options, replaces) =>
  enter((signal) => search(files, options, replaces, signal));

function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  enter(address.has("job") ? (signal) => showJob(address, start, signal) : showHome);
}

function take(files) {
  const options = Object.fromEntries(new FormData($("options")));
  if (!$("options").checkValidity()) say("problem", "Metres a pixel must be a number, such as 0.5.");
  else if (files.length) start([...files], options);
}

$("choose").onclick = () => $("files").click();
$("files").onchange = () => {
  take($("files").files);
  $("files").value = "";
};
addEventListener("submit", (event) => event.target.method === "dialog" || event.preventDefault());
addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  const { items, files } = event.dataTransfer;
  if ([...items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
    say("problem", "That is a folder. Open it, and drop the images inside.");
  } else take(files);
});
addEventListener("hashchange", route);
route();
