// Sends the drafts, the settings and the view to the server, which keeps them over a reload and a restart.

import { call, unlessRefusal } from "./server.js";
import { state, update } from "./store.js";

const DELAY_MS = 250;
const KEEPALIVE_CHARACTERS = 20_000; // A browser lets 64 KiB outlive the page.
const unsaved = new Set();
let timer;

/** `part` is "view", "memory" or a tab. */
export function remember(part) {
  unsaved.add(part);
  clearTimeout(timer);
  timer = setTimeout(save, DELAY_MS);
}

export function setView(changes) {
  update({ view: { ...state.view, ...changes } });
  remember("view");
}

export async function save() {
  const names = [...unsaved];
  if (!names.length) return;
  unsaved.clear();
  const all = { view: state.view, memory: state.settings, ...state.drafts };
  const parts = Object.fromEntries(names.map((name) => [name, all[name]]));
  try {
    await call("remember", { parts }, { keepalive: JSON.stringify(parts).length < KEEPALIVE_CHARACTERS });
  } catch (error) {
    if (state.link !== "up") names.forEach((name) => unsaved.add(name));
    unlessRefusal(error);
  }
}
