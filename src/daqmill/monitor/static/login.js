// The token: taking it from the address or the form, and telling a watcher that it is needed.

import { byId, say } from "./dom.js";
import { request, storeToken } from "./requests.js";

// A token is only kept once the controller has accepted it, so a wrong one replaces no right one.
async function tryToken(token) {
  say("login-result", "Checking…");
  try {
    await request("token", { method: "POST", token });
    storeToken(token);
    say("login-result", "");
    byId("login").reset();
  } catch (error) {
    const isWrong = error.status === 401;
    say("login-result", isWrong ? "Wrong token." : "No answer, so the token was not checked.", "bad");
  }
  document.dispatchEvent(new Event("token"));
}

export async function takeTokenFromAddress() {
  const given = location.hash.match(/^#token=(.+)/)?.[1];
  if (!given) return;
  history.replaceState(null, "", location.pathname + location.search);
  await tryToken(new URLSearchParams(`token=${given.replaceAll("+", "%2B")}`).get("token"));
}

// `state` is "right", "wrong" or "missing". `canWatch` says whether the page was given all the same.
export function showLogin(state, canWatch) {
  byId("login").hidden = state === "right";
  const need = canWatch ? "You are watching. Steering needs" : "Watching and steering need";
  const stale = state === "wrong" ? "This browser has a wrong token. " : "";
  byId("login-need").textContent = `${stale}${need} the controller's token, which is its DAQMILL_TOKEN or ends the address that it printed:`;
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  tryToken(event.target.token.value.trim());
};
addEventListener("hashchange", takeTokenFromAddress);
