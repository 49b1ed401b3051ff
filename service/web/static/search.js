// From chosen files to a finished job.

import { call, json, upload } from "./api.js";
import { $, element, pause, report, say, show } from "./dom.js";
import { confirmDelete } from "./list.js";
import { number, timeLeft, titled } from "./words.js";

// Searching this low lets the slider go below the model's default.
const LOW_SCORE = 0.1;
let models;

/** The last upload, kept so that it can be sent again with other options. */
export let last = {};

export async function loadModels() {
  if (models) return;
  ({ models } = await json("models"));
  $("options").model.replaceChildren(...models.map(({ name }) => element("option", { value: name }, name)));
  $("model-field").hidden = models.length < 2;
}

function showProgress(stage, percent, remaining) {
  say("stage", stage);
  say("remaining", remaining);
  if (percent) $("progress").value = percent;
  else $("progress").removeAttribute("value");
  show("waiting");
}

/** Uploads, then goes to the new job. `replaces` is a failed job to delete. */
export async function search(files, options, replaces, signal) {
  history.pushState(null, "", "#uploading");
  say("waiting-name", titled(files[0].name, files.length));
  $("cancel").onclick = () => location.replace("#");
  showProgress("Uploading…", 0, "");
  addEventListener("beforeunload", (event) => event.preventDefault(), { signal });
  await loadModels();
  const model = models.find(({ name }) => name === options.model) ?? models[0];
  const query = new URLSearchParams(Object.entries(options).filter(([, value]) => value));
  query.set("min_score", Math.min(LOW_SCORE, model.min_score));
  if (options.bands) query.set("bands", options.bands.trim().split(/[\s,]+/).join());
  // The server tells an image's sidecars by their names.
  const form = new FormData();
  for (const file of files) form.append("image", file);
  const response = await upload(`jobs?${query}`, form, signal, (sent, total) => {
    const amount = `${number(sent / 1e6, 1)} of ${number(total / 1e6, 1)} MB`;
    showProgress("Uploading…", (100 * sent) / total, amount);
  });
  const { id } = await response.json();
  if (replaces) await call(`jobs/${replaces}`, { method: "DELETE" }).catch(() => {});
  last = { id, files, options };
  location.replace(`#job=${id}`);
}

/** Shows a job's progress, and gives the job once it has finished. */
export async function follow(id, signal) {
  let job = await json(`jobs/${id}?limit=1`, signal);
  const title = titled(job.inputs[0].name, job.input_counts.total);
  say("waiting-name", title);
  $("cancel").onclick = () =>
    confirmDelete(id, title).then((deleted) => deleted && location.replace("#"), report);
  for (let wait = 150; !job.finished; wait = Math.min(1.3 * wait, 1000)) {
    const stage = job.message ?? (job.started ? "Searching…" : "Waiting for its turn…");
    showProgress(stage, job.progress, timeLeft(job.seconds_left));
    await pause(wait, signal);
    job = await json(`jobs/${id}?limit=0`, signal).catch((error) => {
      // A job outlives its server.
      if (error.status >= 500) return { ...job, message: `${error.message} Trying again…` };
      throw error;
    });
  }
  return job;
}
