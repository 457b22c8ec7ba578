// Which job a tab's stage shows: the one that was picked, or else the one at work, or else the newest.

import { setView } from "../remembering.js";
import { call, oneAtATime } from "../server.js";
import { markSeen } from "../shell/notices.js";
import { hasForm, state, update } from "../store.js";
import { openAwaitedScore } from "./score-editor.js";

const MOST_SIDE_BY_SIDE = 4;

const setPicked = (tab, id) => setView({ picked: { ...state.view.picked, [tab]: id } });

/** A picked job stays, whatever starts or ends. `isAlone` shows it without the others of its group. */
export function pick(id, isAlone = false) {
  setPicked(state.view.tab, id);
  setView({ isEditingScore: false });
  update({ controlsPreview: null, isAlone });
  refreshStage();
}

/** A song that is playing keeps the stage. */
export function followNewJobs(tab) {
  const audio = state.root.querySelector("audio");
  if (!audio || audio.paused) setPicked(tab, null);
  setView({ isEditingScore: false });
  update({ controlsPreview: null, isAlone: false });
  refreshStage();
}

export const refreshStage = oneAtATime(async () => {
  if (!hasForm()) return;
  const { tab } = state.view;
  const strip = await call("strip", { tab });
  const picked = state.view.picked[tab];
  const listed = [...strip.unfinished, ...strip.ended];
  const usual = strip.unfinished[0] ?? strip.ended[0];
  let staged = await call("jobs", { numbers: withItsGroup(picked ?? usual?.id, listed) });
  if (picked && !staged.length) {
    setPicked(tab, null); // It has been deleted.
    staged = await call("jobs", { numbers: withItsGroup(usual?.id, listed) });
  }
  state.strips[tab] = strip;
  if (tab !== state.view.tab) return;
  staged.filter(({ status }) => status === "failed").forEach(markSeen);
  update({ staged });
  await openAwaitedScore(strip);
});

export const canStandTogether = (job) =>
  Boolean(job?.group) && job.groupSize <= MOST_SIDE_BY_SIDE && job.kind !== "sound";

function withItsGroup(id, listed) {
  const job = listed.find((each) => each.id === id);
  const isShared = canStandTogether(job) && !state.isAlone;
  const group = isShared ? listed.filter((each) => each.group === job.group).map((each) => each.id) : [id];
  return group.filter(Boolean).sort((first, second) => first - second);
}
