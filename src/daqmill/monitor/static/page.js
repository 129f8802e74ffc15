// The page's main loop. It fetches the parts that the controller has drawn, and puts them in place.

import { connectButtons, showButtons } from "./commands.js";
import { showDevices } from "./devices.js";
import { byId, say } from "./dom.js";
import { showLogin, takeTokenFromAddress } from "./login.js";
import { showOptions } from "./options.js";
import { request, storedToken } from "./requests.js";
import { showRuns } from "./runs.js";

// The page refreshes often enough to look live, and more often while a run starts or ends.
const REFRESH_MS = 1000, QUICK_REFRESH_MS = 300;
// An answer that takes this long is overdue, and the page says that its figures are old.
const OVERDUE_MS = 2500;
// This is longer than the server waits for the controller, so that the server answers first.
const TIMEOUT_MS = 6000;
const sections = [...document.querySelectorAll("details[data-part]")];
const shown = {};
let answeredAt = null, latestRefresh = 0, timer;

function show(page) {
  document.title = page.title;
  for (const [id, html] of Object.entries(page.parts)) {
    if (shown[id] !== html) byId(id).innerHTML = shown[id] = html;
  }
  byId("scan").hidden = !shown["scan-table"];
  showLogin(page.token, true);
  for (const showPart of [showButtons, showOptions, showDevices, showRuns]) showPart(page);
  document.body.className = "";
  answeredAt = new Date();
  say("contact", "");
}

function showOld(cause) {
  document.body.className = answeredAt ? "stale" : "empty";
  document.title = `⚠ ${cause}`;
  const old = answeredAt ? ` What is shown below is old: it is from ${answeredAt.toLocaleTimeString()}.` : "";
  say("contact", `${cause}.${old}`);
}

const showNoContact = () => showOld("No contact with the controller");

function showLocked() {
  showLogin(storedToken() ? "wrong" : "missing", false);
  if (answeredAt) showOld("Wrong token");
  else say("contact", "");
}

async function refresh(fresh = false) {
  clearTimeout(timer);
  const number = ++latestRefresh, isLatest = () => number === latestRefresh;
  const folded = sections.filter((section) => !section.open).map((section) => section.dataset.part);
  const overdue = setTimeout(() => isLatest() && showNoContact(), OVERDUE_MS);
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const page = await request(`page?folded=${folded}&fresh=${fresh}`, { signal }).catch((error) => error);
  clearTimeout(overdue);
  if (!isLatest()) return;
  const isChanging = page.busy && !["running", "paused"].includes(page.state);
  timer = setTimeout(refresh, isChanging ? QUICK_REFRESH_MS : REFRESH_MS);
  if (page.parts) show(page);
  else if (page.status === 401) showLocked();
  else showNoContact();
}

for (const section of sections) {
  section.open = localStorage.getItem(`folded ${section.dataset.part}`) !== "true";
  section.ontoggle = () => localStorage.setItem(`folded ${section.dataset.part}`, !section.open);
}
connectButtons(() => refresh(true));
document.addEventListener("token", () => refresh());
takeTokenFromAddress().then(() => refresh());
