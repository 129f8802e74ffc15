"use strict";

// The page refreshes often enough to look live during a run, and less often between runs.
const REFRESH_MS = 300, IDLE_REFRESH_MS = 1000;
// This is longer than the server waits for the controller, so that the server answers first.
const TIMEOUT_MS = 6000;
const byId = (id) => document.getElementById(id);
const shown = {};
let latest = null, answeredAt = null, refreshCount = 0, timer;

function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    localStorage.token = token;
    history.replaceState(null, "", location.pathname);
    byId("login").hidden = true;
  }
}

async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (localStorage.token) headers.Authorization = `Bearer ${localStorage.token}`;
  const response = await fetch(`api/${path}`, { headers, ...options });
  const answer = await response.json();
  if (response.status === 401) byId("login").hidden = false;
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

function showMessage(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

function show(page) {
  document.title = page.title;
  const chosen = byId("commands").value;
  for (const [id, html] of Object.entries(page.parts)) {
    if (shown[id] !== html) byId(id).innerHTML = shown[id] = html;
  }
  // The list changes while a module is down. That must not choose another command unseen.
  if (chosen) byId("commands").value = chosen;
  byId("call").hidden = !page.parts.commands;
  byId("start").disabled = byId("terms").hidden = page.busy;
  byId("pause").disabled = page.state !== "running";
  byId("resume").disabled = page.state !== "paused";
  byId("stop").disabled = !["starting", "running", "paused"].includes(page.state);
  if (String(latest?.sources) !== String(page.sources)) {
    byId("without").replaceChildren("leave out: ", ...page.sources.map(sourceCheckbox));
  }
  latest = page;
}

function sourceCheckbox(value) {
  const label = document.createElement("label"), box = document.createElement("input");
  label.append(Object.assign(box, { type: "checkbox", name: "without", value }), ` ${value}`);
  return label;
}

async function refresh() {
  clearTimeout(timer);
  const thisRefresh = ++refreshCount;
  const page = await request("page", { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
  if (thisRefresh !== refreshCount) return;
  document.body.classList.toggle("stale", !page);
  if (page) {
    show(page);
    answeredAt = new Date();
    showMessage("contact", "");
  } else if (answeredAt || byId("login").hidden) {
    document.title = "⚠ no contact";
    const since = answeredAt ? ` since ${answeredAt.toLocaleTimeString()}. What is shown below is old` : "";
    showMessage("contact", `No contact with the controller${since}.`);
  }
  timer = setTimeout(refresh, page?.busy ? REFRESH_MS : IDLE_REFRESH_MS);
}

async function command(path, body = {}) {
  showMessage("refusal", "");
  try {
    await request(path, { method: "POST", body: JSON.stringify(body) });
    return true;
  } catch (error) {
    showMessage("refusal", `Not done: ${error.message}`);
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
byId("call").onsubmit = async (event) => {
  event.preventDefault();
  const form = new FormData(event.target), [module, command] = (form.get("command") ?? "").split(" ");
  const texts = form.get("arguments").split("\n").map((line) => line.trim()).filter(Boolean);
  const body = JSON.stringify({ module, command, arguments: texts });
  byId("result").value = "…";
  byId("result").value = await request("call", { method: "POST", body }).then(
    ({ result }) => (result === null ? "Done." : `Done: ${JSON.stringify(result)}`),
    (error) => `Failed: ${error.message}`,
  );
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  localStorage.token = event.target.token.value.trim();
  event.target.hidden = true;
  showMessage("refusal", "");
  refresh();
};
byId("stop").onclick = () => confirm(`Stop run ${latest.run}?`) && command("stop");
for (const id of ["pause", "resume"]) byId(id).onclick = () => command(id);
addEventListener("hashchange", takeToken);
takeToken();
refresh();
