// The form that calls a module's command, with a field for each of its arguments.

import { byId, element, say } from "./dom.js";
import { Refusal, post } from "./requests.js";

const form = byId("call");
let commands = {}, steers = false, isWaiting = false;

function showArguments() {
  const { help = "", arguments: declared = {} } = commands[byId("commands").value] ?? {};
  const fields = Object.entries(declared).map(([name, about]) => {
    const placeholder = about.default === "None" ? "optional" : (about.default ?? "");
    const input = element("input", { name, placeholder, size: 10, required: !("default" in about) });
    return element("label", {}, `${name} `, input, element("small", {}, ` ${about.type}`));
  });
  byId("arguments").replaceChildren(...fields);
  byId("command-help").textContent = help;
  say("result", "");
}

function enableButton() {
  byId("call-button").disabled = !steers || isWaiting || !(byId("commands").value in commands);
}

// A module that is down lists no commands. The chosen one stays, so that no other is chosen unseen.
export function showDevices(page) {
  const select = byId("commands"), known = [...select.options].map((option) => option.value);
  const chosen = JSON.stringify(commands[select.value] ?? null);
  [commands, steers] = [page.commands, page.token === "right"];
  select.append(...Object.keys(commands).filter((name) => !known.includes(name)).map((name) => new Option(name)));
  if (select.value in commands && JSON.stringify(commands[select.value]) !== chosen) showArguments();
  byId("devices").hidden = !page.has_devices;
  form.hidden = select.options.length < 2;
  enableButton();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const [module, command] = byId("commands").value.split(" ");
  const given = [...byId("arguments").querySelectorAll("input")].filter((input) => input.value.trim());
  const texts = given.map((input) => `${input.name}=${input.value.trim()}`);
  say("result", `Calling ${module} ${command}…`);
  isWaiting = true;
  enableButton();
  try {
    const { result } = await post("call", { module, command, arguments: texts });
    say("result", result === null ? "Done." : `Done: ${JSON.stringify(result)}`, "good");
  } catch (error) {
    const unknown = "No answer came, so it is not known whether the command was carried out.";
    say("result", error instanceof Refusal ? `Failed: ${error.message}` : unknown, "bad");
  }
  isWaiting = false;
  enableButton();
};
byId("call-button").onclick = (event) => event.detail <= 1; // A double click is one click.
byId("commands").onchange = () => (showArguments(), enableButton());
