// The list of runs, with its search. It is fetched again when a run begins or ends.

import { byId } from "./dom.js";
import { request } from "./requests.js";

// The first runs fit on a screen. Each click for older ones adds some screens more.
const FIRST_RUNS = 15, MORE_RUNS = 100;
// Another process may finish a run too, so the first runs are also fetched again this often.
const RELOAD_MS = 10_000;
let count = FIRST_RUNS, shownState = null, shownHtml = null, latestRequest = 0;

async function load() {
  const number = ++latestRequest, query = new URLSearchParams({ count, search: byId("search").value });
  const list = await request(`page/runs?${query}`).catch(() => null);
  if (number !== latestRequest) return;
  if (!list) {
    shownState = null; // The next refresh of the page tries again.
    return;
  }
  if (list.html !== shownHtml) byId("runs").innerHTML = shownHtml = list.html;
  byId("older").hidden = !list.more;
}

export function showRuns(page) {
  const period = count === FIRST_RUNS && !byId("search").value && Math.floor(Date.now() / RELOAD_MS);
  const state = String([page.run, page.busy, page.changes, page.unfinished, period]);
  if (state === shownState) return;
  shownState = state;
  load();
}

byId("search").oninput = () => ((count = FIRST_RUNS), load());
byId("older").onclick = () => ((count += MORE_RUNS), load());
