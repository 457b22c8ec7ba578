// Calls to ui/web/calls, and uploads.

import { state, update } from "./store.js";

const BASE = new URL("../../", import.meta.url);

/** The server's answer to bad input. `field` is the path of the control at fault, if one is. */
class Refusal extends Error {
  constructor(message, field = null) {
    super(message);
    this.field = field;
  }
}

export const address = (path) => new URL(path, BASE).href;

export function call(name, values = {}, options = {}) {
  const headers = { "Content-Type": "application/json" };
  return ask(`call/${name}`, { method: "POST", headers, body: JSON.stringify(values), ...options });
}

/** Resolves to the path of the server's own copy. */
export async function upload(file) {
  if (file.size > state.maxUploadBytes) {
    throw new Refusal(`${file.name} is over ${state.maxUploadBytes / 2 ** 20} MiB. Give it by its path.`);
  }
  return (await ask(`upload?name=${encodeURIComponent(file.name)}`, { method: "PUT", body: file })).path;
}

async function ask(path, options) {
  const response = await fetch(address(path), options).catch(() => null);
  const link = !response ? "lost" : response.status === 401 ? "logged out" : "up";
  if (link !== state.link) update({ link });
  if (!response) throw new Refusal("Shoehorn does not answer.");
  const answer = await response.json().catch(() => ({ error: "Shoehorn met an error. Its terminal has the details." }));
  if (!response.ok) throw new Refusal(answer.error, answer.field);
  return answer;
}

/** Wraps a refresh so that one runs at a time, and one more follows if it was asked for meanwhile. */
export function oneAtATime(refresh) {
  let running = null;
  let isWanted = false;
  async function drain() {
    await null; // One click may ask several times, and only its last state counts.
    while (isWanted) {
      isWanted = false;
      await refresh().catch(unlessRefusal);
    }
    running = null;
  }
  return () => {
    isWanted = true;
    return (running ??= drain());
  };
}

/** For work that nobody asked for: the banner already says that the server is away. */
export function unlessRefusal(error) {
  if (!(error instanceof Refusal)) reportError(error);
}
