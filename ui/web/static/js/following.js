// Keeps what is shown true: asks for the server's pulse, and for whatever that says has changed.

import { judge } from "./form/judging.js";
import { save, setView } from "./remembering.js";
import { call, oneAtATime, unlessRefusal } from "./server.js";
import { refreshStage } from "./stage/choosing.js";
import { hasForm, state, update } from "./store.js";
import { refreshHistory } from "./tabs/history.js";
import { refreshModels } from "./tabs/catalogue.js";

const BUSY_MS = 500;
const IDLE_MS = 2000;
const VRAM_CHANGE_GIB = 0.25;
const RAM_CHANGE_GIB = 1;
let judgedWith = null;

export function openTab(tab) {
  setView({ tab });
  update({ answer: null, staged: [], controlsPreview: null, uploads: {} });
  refreshAll(tab === "models");
}

/** Looking through the disk takes the server a while, so the verdict goes first. */
export function refreshAll(withModels = true) {
  judge().then(() => withModels && refreshModels());
  refreshJobs();
}

function refreshJobs() {
  if (hasForm()) refreshStage();
  if (state.view.tab === "history") refreshHistory();
  refreshFailures();
}

const refreshFailures = oneAtATime(async () => {
  update({ failures: await call("failures", { since: state.view.seenUntil }) });
});

export const beat = oneAtATime(async () => {
  const wasAway = state.link !== "up";
  const before = state.pulse;
  const pulse = await call("pulse", { gpu: state.settings.gpu }).catch((error) => {
    update({ trouble: error.message });
    throw error;
  });
  if (state.trouble) update({ trouble: null });
  if (JSON.stringify(pulse) !== JSON.stringify(before)) update({ pulse });
  judgedWith ??= pulse.usage;
  if (wasAway) save();
  if (wasAway || (before && pulse.modelsRevision !== before.modelsRevision)) return refreshAll();
  const hasJobNews = before && pulse.revision !== before.revision;
  if (hasJobNews || !before) refreshJobs();
  if (hasJobNews || (!pulse.running && freeMemoryMoved(pulse.usage))) {
    judgedWith = pulse.usage;
    judge();
  }
});

function freeMemoryMoved(usage) {
  const moved = (name) => Math.abs((usage[name] ?? 0) - (judgedWith[name] ?? 0));
  return moved("othersGib") >= VRAM_CHANGE_GIB || moved("ramUsedGib") >= RAM_CHANGE_GIB;
}

/** A page that nobody looks at asks for nothing. */
export async function follow() {
  document.addEventListener("visibilitychange", () => (document.visibilityState === "visible" ? beat() : save()));
  addEventListener("pagehide", save);
  for (;;) {
    if (document.visibilityState === "visible") await beat();
    const isBusy = (state.pulse?.work && !state.pulse.isPaused) || state.pulse?.downloads.length;
    await new Promise((resolve) => setTimeout(resolve, isBusy ? BUSY_MS : IDLE_MS));
  }
}

/** For a button: makes the call, says why if it is refused, and shows its outcome at once. */
export async function act(name, values) {
  try {
    const answer = await call(name, values);
    await beat();
    return answer ?? true;
  } catch (error) {
    unlessRefusal(error);
    notify(error.message, { tone: "bad" });
    return null;
  }
}

const NOTICE_MS = 8000;

/** A passing message. `action` is a label and a function. */
export function notify(text, { tone = "plain", action = null } = {}) {
  const notice = { text, tone, action };
  update({ notice });
  setTimeout(() => state.notice === notice && update({ notice: null }), NOTICE_MS);
}
