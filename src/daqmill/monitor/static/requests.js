// Requests to the controller. All addresses are relative, so the page works under any path prefix.

// One proxy may serve several controllers, each under a path of its own and with its own token.
const TOKEN_KEY = `token ${location.pathname}`;

export const storedToken = () => localStorage.getItem(TOKEN_KEY) ?? "";
export const storeToken = (token) => localStorage.setItem(TOKEN_KEY, token);

// The controller has answered, and has not done what it was asked to.
export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// Returns the response. The token has a header of its own, since a proxy may need Authorization.
export function send(path, { token = storedToken(), headers = {}, ...options } = {}) {
  const own = { "X-Daqmill-Token": encodeURIComponent(token.toWellFormed?.() ?? token) };
  if (options.body) own["Content-Type"] = "application/json";
  return fetch(`api/${path}`, { cache: "no-store", ...options, headers: { ...own, ...headers } });
}

// Returns the JSON of the answer. Any error but a Refusal leaves it open what the controller did.
export async function request(path, options) {
  const response = await send(path, options);
  const answer = await response.json();
  if (response.ok) return answer;
  throw response.status < 500 ? new Refusal(response.status, answer.detail) : new Error(answer.detail);
}

export const post = (path, body = {}) => request(path, { method: "POST", body: JSON.stringify(body) });
