// The page of `daqmill view`: the choice of a stored run, and the texts around its plots.

import { byId, say } from "./dom.js";
import { takeTokenFromAddress } from "./login.js";
import { request } from "./requests.js";

const run = new URLSearchParams(location.search).get("run");

async function load() {
  try {
    const numbers = await request("stored/runs");
    byId("stored-runs").replaceChildren(...numbers.map((number) => new Option(`run ${number}`, number)));
    byId("stored-runs").value = run;
    byId("login").hidden = true;
    const texts = await request(`stored?${new URLSearchParams({ run })}`);
    document.title = texts.title;
    for (const part of ["overview", "details"]) byId(part).innerHTML = texts[part];
    say("refusal", "");
  } catch (error) {
    if (error.status === 401) byId("login").hidden = false;
    else say("refusal", error.message);
  }
}

byId("stored-runs").onchange = (event) => (location.search = `run=${event.target.value}`);
document.addEventListener("token", load);
takeTokenFromAddress().then(load);
