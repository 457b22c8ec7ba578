// All that the page shows follows from `state`. The server's `opening` call adds the rest of it.

export const FORM_TABS = ["video", "transfer", "music"];
export const TAB_LABELS = {
  video: "Image / Video",
  transfer: "Video to Video",
  music: "Music",
  history: "Queue and history",
  models: "Models",
};

export const state = {
  link: "up",
  trouble: null, // Why the server cannot read its queue.
  view: {}, // Remembered: the open tab and folds, the job on each stage, the last failure seen.
  settings: {}, // Remembered.
  drafts: {}, // Remembered, by tab.
  forms: {}, // By tab, as are the next three.
  verdicts: {},
  effects: {},
  strips: {},
  answer: null, // To the last press of the button.
  uploads: {}, // By field: that one is on its way, or why it failed.
  pulse: null,
  staged: [],
  failures: [],
  notice: null,
  dialog: null,
};

let draw = () => {};
let isScheduled = false;

export function drawWith(view) {
  draw = view;
}

/** Changes `state`, if given changes, and draws the page once the present task is over. */
export function update(changes) {
  Object.assign(state, changes);
  if (isScheduled) return;
  isScheduled = true;
  queueMicrotask(() => {
    isScheduled = false;
    draw();
  });
}

export const hasForm = () => FORM_TABS.includes(state.view.tab);
