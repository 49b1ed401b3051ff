// A finished job: its images, and whichever one is chosen.

import { json } from "./api.js";
import { loadBoxes } from "./boxes.js";
import { $, element, report, say, show } from "./dom.js";
import { showResults } from "./results.js";
import { follow, last } from "./search.js";
import { number, plain } from "./words.js";

/** `start` begins another search. */
export async function showJob(address, start, signal) {
  const job = await follow(encodeURIComponent(address.get("job")), signal);
  const overview = await json(`jobs/${job.id}/overview`, signal);
  const first = overview.inputs.find(({ error }) => !error)?.index ?? 0;
  const index = Math.max(parseInt(address.get("image") ?? first) || 0, 0);
  const [input] = (await json(`jobs/${job.id}?limit=1&offset=${index}`, signal)).inputs;
  if (!input) throw Error("This search has no such image.");
  const path = `jobs/${job.id}/inputs/${index}`;
  const boxes = input.error ? null : await loadBoxes(path, signal);

  document.title = `${input.name} · skewbox`;
  say("name", input.name);
  say("facts", boxes ? facts(boxes.image) : "");
  say("picture-note", "");
  listInputs(job, overview, input, address, signal);
  listWarnings(job, input);
  for (const id of ["map", "fit", "found", "object", "saving"]) $(id).hidden = !boxes;
  $("failure").hidden = Boolean(boxes);
  $("job").classList.toggle("alone", !boxes && job.input_counts.total === 1);
  show("job");
  if (boxes) showResults({ job, input, boxes, path, address }, overview.min_score, signal);
  else showFailure(job, input, start);
}

function facts({ width, height, gsd_m: metres, crs }) {
  const parts = [`${number(width)} × ${number(height)} pixels`];
  if (metres) parts.push(`${+metres.toPrecision(2)} m a pixel`);
  if (crs === "pixel") parts.push("no location");
  return parts.join(" · ");
}

function listInputs(job, overview, chosen, address, signal) {
  const { total } = job.input_counts, select = $("inputs");
  const label = `Images, with their objects scoring ${number(overview.min_score, 2)} or more`;
  const group = element("optgroup", { label });
  let listed = 0;
  const add = ({ inputs }) => {
    for (const { index, name, count, error } of inputs) {
      const found = error ? "failed" : number(count);
      group.append(element("option", { value: index }, `${name} (${found})`));
    }
    listed += inputs.length;
    select.value = chosen.index;
    $("more-inputs").hidden = listed >= total;
  };
  select.replaceChildren(group);
  add(overview);
  say("inputs-label", `Image ${number(chosen.index + 1)} of ${number(total)}`);
  $("inputs-field").hidden = total < 2;
  $("more-inputs").onclick = () => {
    $("more-inputs").hidden = true;
    json(`jobs/${job.id}/overview?offset=${listed}`, signal).then(add, report);
  };
  select.onchange = () => {
    address.set("image", select.value);
    address.delete("at");
    location.hash = address;
  };
}

function listWarnings(job, input) {
  // The job repeats its inputs' warnings, after a name.
  const own = job.warnings.filter((text) => !input.warnings.some((its) => text.endsWith(its)));
  const texts = [...input.warnings, ...(job.input_counts.total > 1 ? own : [])];
  $("warnings").replaceChildren(...texts.map((text) => element("li", { className: "note" }, plain(text))));
}

function showFailure(job, { name, error }, start) {
  const needsBands = /; set bands, |^bands: /.test(error), isCoarse = /; set scale to /.test(error);
  const canRetry = last.id === job.id && (needsBands || isCoarse);
  const advice = needsBands && !canRetry ? " Choose it again, and name the bands under Options." : "";
  say("reason", plain(error) + advice);
  $("retry").hidden = !canRetry;
  $("retry-bands").hidden = !needsBands;
  $("retry").querySelector("button").textContent = needsBands ? "Search again" : "Search anyway";
  $("retry").onsubmit = () => {
    const change = needsBands ? { bands: $("retry").bands.value } : { scale: 1 };
    const options = { ...last.options, ...change };
    if (!job.input_counts.successful) return start(last.files, options, job.id);
    // The change would be wrong for the other images, so only this one goes, with its sidecars.
    const stem = name.replace(/\.[^.]*$/, "");
    const belongs = (file) => [".", "_RPC."].some((mark) => file.name.startsWith(stem + mark));
    start(last.files.filter((file) => file.name === stem || belongs(file)), options);
  };
}
