// The buttons of run control. Each command names its run, and is answered beside the buttons.

import { byId, say } from "./dom.js";
import { clearOptions, markRefused, settings, startRequest } from "./options.js";
import { Refusal, post } from "./requests.js";

// A sound controller answers sooner than this, unless it is starting devices.
const SLOW_MS = 2000;
// That a command was carried out is shown for this long. The page itself then shows the state.
const DONE_MS = 5000;
const waiting = new Set(); // the buttons whose commands have not been answered
let page = null, latestCommand = 0, answeredAt = 0, refresh;

function enableButtons() {
  const { state, busy, scan, token } = page;
  const isOpen = ["running", "paused"].includes(state);
  const allowed = {
    start: !busy && !scan?.running,
    pause: state === "running",
    resume: state === "paused",
    stop: isOpen || state === "starting" || scan?.running,
    apply: isOpen,
    "resume-scan": !scan?.running,
  };
  for (const [id, isAllowed] of Object.entries(allowed)) {
    byId(id).disabled = !isAllowed || token !== "right" || waiting.has(id);
  }
}

// `doing` says what is under way, and `done` makes the text for the answer.
async function command(id, path, body, doing, done) {
  const number = ++latestCommand;
  const tell = (text, tone) => number === latestCommand && say("feedback", text, tone);
  const slow = setTimeout(() => tell(`${doing}… The controller has not answered yet.`, "warn"), SLOW_MS);
  tell(`${doing}…`);
  waiting.add(id);
  enableButtons();
  markRefused();
  try {
    tell(done(await post(path, body)), "good");
    setTimeout(() => tell(""), DONE_MS);
  } catch (error) {
    const isRefusal = error instanceof Refusal;
    const unknown = `${doing}: no answer came, so it is not known whether that was done.`;
    tell(isRefusal ? `Not done: ${error.message}` : unknown, "bad");
    markRefused(error.message);
  }
  clearTimeout(slow);
  answeredAt = Date.now();
  await refresh();
  waiting.delete(id);
  enableButtons();
}

function start() {
  command("start", ...startRequest(), "Starting", ({ run, scan }) => {
    clearOptions();
    return scan ? `Scan ${scan} has started.` : `Run ${run} has started.`;
  });
}

function stop() {
  const { run } = page, { scan, running } = page.scan ?? {};
  const [what, path, body] = running ? [`scan ${scan}`, "scan/stop", { scan }] : [`run ${run}`, "stop", { run }];
  if (confirm(`Stop ${what}?`)) command("stop", path, body, `Stopping ${what}`, () => `Stopped ${what}.`);
}

const actions = {
  start,
  stop,
  pause: ({ run }) => command("pause", "pause", { run }, `Pausing run ${run}`, () => `Run ${run} is paused.`),
  resume: ({ run }) => command("resume", "resume", { run }, `Resuming run ${run}`, () => `Run ${run} goes on.`),
  apply: ({ run }) =>
    command("apply", "change", { run, settings: settings() }, `Changing run ${run}`, () => {
      clearOptions();
      return `Run ${run} has the new values.`;
    }),
  "resume-scan": ({ scan: { scan } }) =>
    command("resume-scan", "scan/resume", { scan }, `Resuming scan ${scan}`, () => `Scan ${scan} goes on.`),
};

// `refreshPage` fetches the state that a command has led to.
export function connectButtons(refreshPage) {
  refresh = refreshPage;
  for (const [id, action] of Object.entries(actions)) {
    byId(id).onclick = (event) => event.detail > 1 || action(page); // A double click is one click.
  }
}

export function showButtons(latest) {
  // A refusal stays until it has been there for long enough to be read, and the state has moved on.
  const hasMovedOn = latest.state !== page?.state || latest.run !== page?.run;
  if (hasMovedOn && !waiting.size && Date.now() > answeredAt + DONE_MS) say("feedback", "");
  page = latest;
  byId("stop").textContent = page.scan?.running ? "Stop scan" : "Stop run";
  byId("apply").textContent = `Apply to run ${page.run}`;
  byId("resume-scan").hidden = !page.scan?.failure;
  enableButtons();
}
