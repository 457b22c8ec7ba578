// The form's score, edited on the stage: its notation, its text, its faults by bar, and its melody.

import { button } from "../controls.js";
import { h } from "../dom.js";
import { act } from "../following.js";
import { changeDraft, draft, fieldAt, replaceDraft, setFields, typed } from "../form/draft.js";
import { labelled } from "../form/fields.js";
import { press } from "../form/launch.js";
import { setView } from "../remembering.js";
import { call, oneAtATime } from "../server.js";
import { confirmed } from "../shell/dialog.js";
import { state, update } from "../store.js";
import { isMelodyPlaying, playMelody, stopMelody } from "./melody.js";
import { notation } from "./notation.js";

const HINT = "Paste a score in ABC notation, or press “Score first” to have one written.";
let reading = { text: "", faults: [], remarks: [], notes: [], facts: "" };
let checked = "";

const check = oneAtATime(async () => {
  const text = checked;
  reading = { text, ...(await call("check_score", { text })) };
  update();
});

/** The newest reading, which follows the text by a moment. */
function readingOf(text) {
  if (text !== checked) {
    checked = text;
    check();
  }
  return reading;
}

export function isEditingScore() {
  const isEditing = Boolean(state.view.isEditingScore && fieldAt("abc"));
  if (!isEditing && isMelodyPlaying()) stopMelody();
  return isEditing;
}

const edit = (isEditingScore) => setView({ isEditingScore });

export function scoreField(field) {
  const text = typed(field.path);
  const buttons = [
    button(text ? "Edit the score" : "Write or paste one", () => edit(true), { icon: "edit" }),
    text && h("span.help", {}, readingOf(text).facts),
    text && button("Remove the score", removeScore, { icon: "close", isBare: true }),
  ];
  return labelled(field, h("div.buttons", {}, buttons), { look: "wide", help: "" });
}

function removeScore() {
  const { abc, ...fields } = draft().fields;
  const { previous, ...rest } = draft();
  replaceDraft({ ...rest, fields }, {}, "The score is removed.");
}

export function scoreEditor() {
  const text = typed("abc") ?? "";
  const { faults, remarks, notes, facts } = text ? readingOf(text) : { faults: [], remarks: [], notes: [] };
  const oninput = ({ target }) => setFields({ abc: target.value }, { isTyping: true });
  const hear = isMelodyPlaying()
    ? button("Stop the melody", stopMelody, { icon: "stop" })
    : button("Play the melody", () => playMelody(notes), { icon: "play", disabled: !notes.length });
  const close = button("Close the score", () => edit(false), { icon: "close", isBare: true });
  const box = { "aria-label": "The score's text", value: text, placeholder: HINT, spellcheck: "false", oninput };
  return h(
    "div.score-editor",
    {},
    h("div.buttons", {}, h("h2", {}, "Score"), h("span.help", {}, facts), hear, close),
    h("div.paper", {}, notation(text)),
    h("textarea", box),
    h(
      "ul",
      {},
      faults.map((fault) => h("li.problem", {}, fault)),
      remarks.map((remark) => h("li.help", {}, remark)),
    ),
  );
}

/** Stops after the score, which then opens in the editor. */
export function scoreButton() {
  if (!fieldAt("abc") || typed("abc") || typed("continue_from")) return null;
  const onclick = async () => {
    const queued = await press("submit", { changes: { stage: "plan" } });
    if (queued) changeDraft({ awaitedScore: queued.jobs[0] }, { tab: "music" });
  };
  return button(typed("cover") ? "Transcribe" : typed("abc_path") ? "Open its score" : "Score first", onclick);
}

export async function openAwaitedScore({ ended }) {
  const job = ended.find(({ id }) => id === draft().awaitedScore);
  if (!job) return;
  changeDraft({ awaitedScore: null });
  if (job.status !== "done" || typed("abc")) return;
  const fields = await act("score_into", { job: job.id });
  if (!fields) return;
  setFields(fields, { tab: job.tab });
  edit(true);
}

/** With the take's own style and lyrics. */
export async function editScoreOf(job) {
  const present = state.drafts[job.tab].fields.abc;
  const question = ["Replace the form's score?", "It differs from this take's. Undo brings it back.", "Replace"];
  if (present && present !== job.score && !(await confirmed(...question))) return;
  const answer = await act("score_of", { job: job.id, settings: state.settings });
  if (!answer) return;
  replaceDraft(answer.draft, answer.settings, `The form has job ${job.id}'s score, style and lyrics.`);
  edit(true);
}
