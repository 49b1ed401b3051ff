// The list of jobs.

import { call, json } from "./api.js";
import { $, ask, element, pause, report, say } from "./dom.js";
import { counted, number, titled } from "./words.js";

const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const PAGE = 20;

export async function confirmDelete(id, title) {
  say("delete-name", title);
  const confirmed = await ask("delete-dialog");
  if (confirmed) await call(`jobs/${id}`, { method: "DELETE" });
  return Boolean(confirmed);
}

/** The job's own counts are at the low score that it was searched with, so are not used. */
function outcome({ finished, started, message, progress, input_counts: inputs }, overview) {
  if (!finished) return [message ? "Paused" : started ? `Searching, ${progress}%` : "Waiting", ""];
  if (!inputs.successful) return ["Failed", ""];
  const failures = inputs.failed ? `, ${number(inputs.failed)} failed` : "";
  if (overview.count === null) return [`Finished${failures}`, ""];
  const score = overview.min_score ? `scoring ${number(overview.min_score, 2)} or more` : "";
  return [counted(overview.count, "object") + failures, score];
}

async function addRow(job, signal) {
  const [name, result] = [element("span", { className: "name" }), element("span")];
  const [when, remark] = [element("small", {}, WHEN.format(new Date(job.created))), element("small")];
  const remove = element("button", { className: "link", type: "button" }, "Delete");
  const link = element("a", { href: `#job=${job.id}` }, name, result, when, remark);
  const row = element("li", { hidden: true }, link, remove);
  $("jobs").append(row);
  const drop = () => {
    row.remove();
    $("searches").hidden = !$("jobs").children.length && $("older").hidden;
  };
  remove.onclick = () =>
    confirmDelete(job.id, name.textContent).then((deleted) => deleted && drop(), report);
  try {
    for (let overview; row.isConnected; job = await json(`jobs/${job.id}?limit=0`, signal)) {
      if (!overview || job.finished) overview = await json(`jobs/${job.id}/overview`, signal);
      name.textContent = titled(overview.inputs[0].name, job.input_counts.total);
      remove.ariaLabel = `Delete ${name.textContent}`;
      [result.textContent, remark.textContent] = outcome(job, overview);
      result.className = job.status;
      row.hidden = false;
      if (job.finished) return;
      await pause(2000, signal);
    }
  } catch (error) {
    if (error.status === 404) drop();
    else report(error);
  }
}

export async function listJobs(signal, after) {
  const query = new URLSearchParams({ limit: PAGE, ...(after && { after }) });
  const { jobs, links } = await json(`jobs?${query}`, signal);
  if (!after) $("jobs").replaceChildren();
  for (const job of jobs) addRow(job, signal);
  $("searches").hidden = !$("jobs").children.length;
  $("older").hidden = !links.length;
  $("older").onclick = () => {
    $("older").hidden = true;
    listJobs(signal, jobs.at(-1).id).catch(report);
  };
}
