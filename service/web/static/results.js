// The controls beside the picture: score, classes, details and downloads.

import { call } from "./api.js";
import { $, element, report, say } from "./dom.js";
import { Viewer } from "./map.js";
import { counted, number } from "./words.js";

export function showResults({ job, input, boxes, path, address }, usualScore, signal) {
  let saving;
  // Browsers limit how often the address may change.
  function remember(name, ...values) {
    address.delete(name);
    for (const value of values) address.append(name, value);
    clearTimeout(saving);
    saving = setTimeout(() => {
      const stillHere = !signal.aborted && location.hash.includes(job.id);
      if (stillHere) history.replaceState(null, "", `#${address}`);
    }, 200);
  }

  function select(index) {
    viewer.selected = index;
    viewer.redraw();
    $("hint").hidden = index >= 0;
    const rows = index < 0 ? [] : describe(boxes, index);
    $("details").replaceChildren(
      ...rows.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]),
    );
    if (index >= 0) $("object").scrollIntoView({ block: "nearest" });
  }

  function step(by) {
    const { shown } = boxes, now = shown.indexOf(viewer.selected);
    select(shown.at(now < 0 ? Math.min(by, 0) : (now + by) % shown.length));
    viewer.visit(viewer.selected);
  }

  function update() {
    const counts = boxes.sift(), { shown } = boxes;
    for (const { label, row, count } of classes) {
      count.textContent = number(counts[label]);
      row.classList.toggle("none", !counts[label]);
    }
    say("total", boxes.count ? counted(shown.length, "object") : "Nothing found");
    say("score-value", number(boxes.minScore, 2));
    $("previous").disabled = $("next").disabled = !shown.length;
    $("save").disabled = boxes.image.classes.every((name) => boxes.hiddenClasses.has(name));
    if (shown.includes(viewer.selected)) viewer.redraw();
    else select(-1);
  }

  const place = address.get("at")?.split("_").map(Number);
  const viewer = new Viewer(boxes, place?.length === 3 && place.every(isFinite) && place, {
    onPick: select,
    onMove: (place) => remember("at", place.join("_")),
  }, signal);

  const lowest = boxes.image.min_score, asked = parseFloat(address.get("score"));
  $("score").min = Math.floor(lowest * 100 + 1e-6) / 100;
  $("score").value = boxes.minScore = Math.max(Math.min(asked >= 0 ? asked : usualScore, 1), lowest);
  $("score").oninput = () => {
    remember("score", (boxes.minScore = Math.max($("score").valueAsNumber, lowest)));
    update();
  };
  boxes.hiddenClasses = new Set(address.getAll("hide"));
  const classes = listClasses(boxes, () => {
    remember("hide", ...boxes.hiddenClasses);
    update();
  });
  $("previous").onclick = () => step(-1);
  $("next").onclick = () => step(1);
  $("every-field").hidden = job.input_counts.successful < 2;
  $("download").onsubmit = () => download(job, input, boxes).catch(report);
  update();
  viewer.addPicture(path, signal);
}

/** Those with any box, or hidden, the commonest first. The order stays as the slider moves. */
function listClasses(boxes, onChange) {
  const counts = boxes.sift(), { classes, counts: stored } = boxes.image;
  const listed = [...classes.entries()]
    .filter(([, name]) => Object.hasOwn(stored, name) || boxes.hiddenClasses.has(name))
    .sort(([a], [b]) => counts[b] - counts[a])
    .map(([label, name]) => {
      const toggle = element("input", { type: "checkbox", checked: !boxes.hiddenClasses.has(name) });
      toggle.onchange = () => {
        boxes.hiddenClasses[toggle.checked ? "delete" : "add"](name);
        onChange();
      };
      const swatch = element("span", { className: "swatch" });
      swatch.style.background = boxes.colour(label);
      const count = element("span", { className: "count" });
      const parts = [toggle, swatch, element("span", {}, name), count];
      return { label, count, row: element("li", {}, element("label", { className: "check" }, ...parts)) };
    });
  $("classes").replaceChildren(...listed.map(({ row }) => row));
  return listed;
}

function describe(boxes, i) {
  const { crs, classes } = boxes.image, east = boxes.east[i], north = boxes.north[i];
  const degrees = (value, signs) => `${number(Math.abs(value), 5)}° ${signs[+(value < 0)]}`;
  const size = isNaN(boxes.length_m[i])
    ? `${number(boxes.length[i])} × ${number(boxes.width[i])} pixels`
    : `${number(boxes.length_m[i], 1)} × ${number(boxes.width_m[i], 1)} m`;
  const position = {
    pixel: `x ${number(boxes.x[i])}, y ${number(boxes.y[i])}`,
    "EPSG:4326": `${degrees(north, "NS")}, ${degrees(east, "EW")}`,
  }[crs] ?? `${+east.toPrecision(9)}, ${+north.toPrecision(9)} (${crs})`;
  return [
    ["Class", classes[boxes.label[i]]],
    ["Score", number(boxes.score[i], 2)],
    ["Size", size],
    ...(isNaN(boxes.azimuth[i]) ? [] : [["Azimuth", `${number(boxes.azimuth[i])}° from north`]]),
    ["Position", position],
  ];
}

async function download(job, input, boxes) {
  const { format, every } = $("download"), { suffix } = format.selectedOptions[0].dataset;
  const query = new URLSearchParams({ format: format.value, min_score: boxes.minScore });
  const whole = every.checked && !$("every-field").hidden;
  if (!whole) query.set("input", input.index);
  const wanted = boxes.image.classes.filter((name) => !boxes.hiddenClasses.has(name));
  if (boxes.hiddenClasses.size) query.set("classes", wanted.join());
  const stem = whole ? "all-images" : input.name.split("/").at(-1).replace(/\.[^.]*$/, "");
  say("problem", "");
  say("save", "Preparing…");
  try {
    const file = await (await call(`jobs/${job.id}/results?${query}`)).blob();
    const href = URL.createObjectURL(file);
    element("a", { href, download: `${stem}-objects${suffix}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } finally {
    say("save", "Download");
  }
}
