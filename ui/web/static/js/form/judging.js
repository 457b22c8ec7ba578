// Asks the server for the open tab's controls and verdict, and then for what takes longer.

import { call, oneAtATime } from "../server.js";
import { hasForm, state, update } from "../store.js";
import { refreshModels } from "../tabs/catalogue.js";
import { asked } from "./draft.js";

const TYPING_MS = 180;
const ADVICE_MS = 250;
const SETTINGS = ["speed", "offload", "quantization"];
let typing;
let advising;
let round = 0;

export async function judge(isTyping = false) {
  round += 1;
  clearTimeout(typing);
  clearTimeout(advising);
  if (isTyping) typing = setTimeout(judge, TYPING_MS);
  else await Promise.all([refreshForm(), refreshVerdict()]);
}

const refreshForm = oneAtATime(async () => {
  if (!hasForm()) return;
  const { tab } = state.view;
  state.forms[tab] = await call("form", asked());
  update();
});

const refreshVerdict = oneAtATime(async () => {
  if (!hasForm()) return;
  const { tab } = state.view;
  const verdict = await call("verdict", asked()).catch((error) => ({
    tone: "bad",
    headline: "No verdict",
    text: error.message,
    cures: [],
  }));
  const before = state.verdicts[tab];
  verdict.about = JSON.stringify([verdict.plan?.phases, verdict.plan?.budgetGib.toFixed(1), state.settings]);
  verdict.fix = verdict.needs_fix && before?.about === verdict.about ? before.fix : null;
  state.verdicts[tab] = verdict;
  const isSameModel = before?.filled && before.filled.model === verdict.filled?.model;
  if (isSameModel && before.download_bytes && !verdict.download_bytes) refreshModels(); // A job has fetched it.
  update();
  clearTimeout(advising);
  advising = setTimeout(advise, verdict.needs_fix ? 0 : ADVICE_MS);
});

/** Each of these takes many plans, so it gives way as soon as the form changes. */
const advise = oneAtATime(async () => {
  const { tab } = state.view;
  const verdict = state.verdicts[tab];
  const started = round;
  if (!hasForm() || !verdict) return;
  if (verdict.needs_fix && !verdict.fix) {
    const fix = await call("fix", asked());
    if (started !== round) return;
    verdict.fix = fix;
    update();
  }
  if (state.effects[tab]?.about === verdict.about) return;
  const effects = { about: verdict.about };
  for (const name of verdict.plan ? SETTINGS : []) {
    effects[name] = await call("effects", { ...asked(), name });
    if (started !== round) return;
  }
  state.effects[tab] = effects;
  update();
});
