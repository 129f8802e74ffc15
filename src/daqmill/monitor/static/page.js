"use strict";

const PERIOD = 300, IDLE_PERIOD = 1000, PATIENCE = 6000;
const byId = (id) => document.getElementById(id);
const shown = {};
let latest = null, heard = null, asked = 0, timer;

function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    localStorage.token = token;
    history.replaceState(null, "", location.pathname);
    byId("login").hidden = true;
  }
}

async function ask(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (localStorage.token) headers.Authorization = `Bearer ${localStorage.token}`;
  const response = await fetch(`api/${path}`, { headers, ...options });
  const answer = await response.json();
  if (response.status === 401) byId("login").hidden = false;
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

function say(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

function show(page) {
  document.title = page.title;
  for (const [id, html] of Object.entries(page.parts)) {
    if (shown[id] !== html) byId(id).innerHTML = shown[id] = html;
  }
  byId("start").disabled = byId("terms").hidden = page.busy;
  byId("pause").disabled = page.state !== "running";
  byId("resume").disabled = page.state !== "paused";
  byId("stop").disabled = !["running", "paused"].includes(page.state);
  byId("restore").hidden = !page.parts.since;
  if (String(latest?.sources) !== String(page.sources)) {
    byId("without").replaceChildren("leave out: ", ...page.sources.map(choice));
  }
  latest = page;
}

function choice(value) {
  const label = document.createElement("label"), box = document.createElement("input");
  label.append(Object.assign(box, { type: "checkbox", name: "without", value }), ` ${value}`);
  return label;
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++asked, query = `page?log=${byId("log").checked}`;
  const page = await ask(query, { signal: AbortSignal.timeout(PATIENCE) }).catch(() => null);
  if (turn !== asked) return;
  document.body.classList.toggle("stale", !page);
  if (page) {
    show(page);
    heard = new Date();
    say("contact", "");
  } else if (heard || byId("login").hidden) {
    document.title = "⚠ no contact";
    const since = heard ? ` since ${heard.toLocaleTimeString()}. What is shown below is old` : "";
    say("contact", `No contact with the controller${since}.`);
  }
  timer = setTimeout(refresh, page?.busy ? PERIOD : IDLE_PERIOD);
}

async function command(path, body = {}) {
  say("refusal", "");
  try {
    await ask(path, { method: "POST", body: JSON.stringify(body) });
    return true;
  } catch (error) {
    say("refusal", `Not done: ${error.message}`);
    return false;
  } finally {
    refresh();
  }
}

byId("control").onsubmit = async (event) => {
  event.preventDefault();
  const form = new FormData(event.target);
  const started = await command("start", {
    type: form.get("type"),
    comment: form.get("comment"),
    duration: form.get("duration").trim() || null,
    events: form.get("events") || null,
    settings: form.get("settings").split("\n").filter((line) => line.trim()),
    without: form.getAll("without"),
  });
  // A limit or a left-out source must not slip into the next run unseen.
  if (started) event.target.reset();
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  localStorage.token = event.target.token.value.trim();
  event.target.hidden = true;
  say("refusal", "");
  refresh();
};
byId("stop").onclick = () => confirm(`Stop run ${latest.run}?`) && command("stop");
for (const id of ["pause", "resume"]) byId(id).onclick = () => command(id);
for (const id of ["reset", "restore"]) byId(id).onclick = () => command(`histograms/${id}`);
byId("log").onchange = refresh;
addEventListener("hashchange", takeToken);
takeToken();
refresh();
