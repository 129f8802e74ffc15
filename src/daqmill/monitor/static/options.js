// The form of a run's options: parameters, sources that are left out, and a scan.
// Whatever differs from the configuration is also listed above the fold, so nothing is set unseen.

import { byId, element, say } from "./dom.js";
import { request } from "./requests.js";

const form = byId("control");
let currentRun = null; // It is null between runs.
let loaded = null, wanted = null; // The state that the fields show, and the one that they should.

const parameterInputs = () => [...byId("parameters").querySelectorAll("[name]")];
const isChanged = (input) => ![input.dataset.value, ""].includes(input.value.trim());
const leftOut = () => [...form.querySelectorAll("[name=without]:checked")];
const isScan = () => Boolean(form.scan_key.value);

function parameterField({ key, value, kind, choices, meaning }) {
  const options = [...new Set([value, ...choices])].map((choice) => new Option(choice, choice));
  const input = choices.length
    ? element("select", { name: key }, ...options)
    : element("input", { name: key, value, placeholder: value || "not set", spellcheck: false });
  Object.assign(input.dataset, { value, kind });
  const help = element("small", {}, [meaning, kind && `Give ${kind}.`].filter(Boolean).join(" "));
  return element("label", { className: "parameter" }, element("span", {}, key), input, help);
}

function sourceField([name, need]) {
  const box = element("input", { type: "checkbox", name: "without", value: name, disabled: Boolean(need) });
  return element("label", {}, box, ` ${name}`, need ? element("small", {}, ` (${need})`) : "");
}

// The form is fetched only once it is opened. What was typed is kept while the run stays the same.
async function load() {
  if (!byId("options").open || loaded === wanted) return;
  const asked = (loaded = wanted);
  try {
    const { parameters, sources } = await request("page/form");
    if (asked !== wanted) return;
    const typed = new Map(parameterInputs().filter(isChanged).map((input) => [input.name, input.value]));
    const offered = parameters.filter((each) => each.can_change || currentRun === null);
    byId("parameters").replaceChildren(...offered.map(parameterField));
    for (const input of parameterInputs()) input.value = typed.get(input.name) ?? input.value;
    byId("without").replaceChildren(...Object.entries(sources).map(sourceField));
    form.scan_key.replaceChildren(new Option("no scan", ""), ...offered.map(({ key }) => new Option(key)));
    say("options-note", offered.length ? "" : "No parameter can change during this run.");
  } catch (error) {
    loaded = null;
    say("options-note", `The parameters could not be listed: ${error.message}`, "bad");
  }
  filter();
  showChanges();
}

function filter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  for (const input of parameterInputs()) {
    input.parentElement.hidden = !words.every((word) => input.name.toLowerCase().includes(word));
  }
}

function chip(text, undo) {
  const onclick = () => (undo(), showChanges());
  const button = element("button", { type: "button", ariaLabel: `Undo: ${text}`, onclick }, "×");
  return element("code", {}, text, button);
}

function showChanges() {
  for (const input of parameterInputs()) input.classList.toggle("changed", isChanged(input));
  const chips = parameterInputs().filter(isChanged).map((input) => {
    const { name, value, dataset } = input;
    return chip(`${name}: ${dataset.value || "not set"} → ${value}`, () => (input.value = dataset.value));
  });
  chips.push(...leftOut().map((box) => chip(`without ${box.value}`, () => (box.checked = false))));
  if (isScan()) {
    const text = `scan ${form.scan_key.value} = ${form.scan_values.value}`;
    chips.push(chip(text, () => (form.scan_key.value = "")));
  }
  byId("changes").replaceChildren(...chips);
  byId("pending").hidden = !chips.length;
  byId("start").textContent = isScan() ? "Start scan" : "Start run";
}

export function settings() {
  return parameterInputs().filter(isChanged).map(({ name, value, dataset }) => {
    return `${name}=${dataset.kind === "text" ? JSON.stringify(value) : value.trim()}`;
  });
}

// Returns the path and the body of the request that starts what the form describes.
export function startRequest() {
  const body = {
    type: form.type.value.trim(),
    comment: form.comment.value,
    duration: form.duration.value.trim() || null,
    events: form.events.value.trim() || null,
    settings: settings(),
    without: leftOut().map((box) => box.value),
  };
  const values = [`${form.scan_key.value}=${form.scan_values.value}`];
  return isScan() ? ["scan", { ...body, values }] : ["start", body];
}

// Marks the field that a refusal names. A refusal begins with the key that is wrong.
export function markRefused(detail = "") {
  for (const input of form.elements) input.ariaInvalid = detail.startsWith(`${input.name}:`) || null;
}

function dropChanges() {
  for (const id of ["parameters", "without"]) byId(id).replaceChildren();
  form.scan_key.value = "";
  loaded = null;
  showChanges();
}

export function clearOptions() {
  form.reset();
  dropChanges();
}

// Parameters that were typed for one run are never carried into another.
export function showOptions(page) {
  const run = page.in_run || page.scan?.running ? page.run : null, inRun = run !== null;
  if (run !== currentRun) {
    byId("options").open = false;
    dropChanges();
  }
  [currentRun, wanted] = [run, String([run, page.changes])];
  for (const each of form.querySelectorAll(".before-run")) each.hidden = inRun;
  byId("apply").hidden = !inRun;
  byId("pending-title").textContent = inRun ? "Not applied yet:" : "For the next run:";
  byId("options-title").textContent = inRun ? "Change parameters" : "Parameters, sources and scans";
  load();
}

form.onsubmit = (event) => event.preventDefault(); // Enter in a field must not start a run.
form.oninput = () => (filter(), showChanges());
byId("options").ontoggle = load;
