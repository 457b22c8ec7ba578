// The verdict, its cures and the button, which never scroll away. A press is answered here.

import { button, counted } from "../controls.js";
import { h } from "../dom.js";
import { act, beat, openTab } from "../following.js";
import { icon } from "../icons.js";
import { call, unlessRefusal } from "../server.js";
import { followNewJobs } from "../stage/choosing.js";
import { scoreButton } from "../stage/score-editor.js";
import { state, update } from "../store.js";
import { asked, changeDraft, changeSettings, draft, form, setFields, typed, verdict } from "./draft.js";
import { reveal } from "./form.js";
import { judge } from "./judging.js";
import { noteFilm } from "./storyboard.js";

const ANSWER_MS = 6000;
const ICONS = { good: "check", paused: "pause", waiting: "edit", bad: "alert" };
let isPressed = false;

function buttonLabel() {
  if (typed("continue_from")) return typed("keep_seconds") == null ? "Continue the song" : "Redo the rest";
  return typed("abc") ? "Render from this score" : (form()?.button ?? "Generate");
}

export function launch() {
  const takes = draft().takes > 1 ? ` (${draft().takes} takes)` : "";
  const props = { look: "primary", id: "launch", title: "Ctrl+Enter", "aria-busy": isPressed };
  return h(
    "div.launch",
    {},
    verdict() && verdictView(verdict()),
    h("p.answer", { id: "answer", role: "status", class: state.answer?.tone }, state.answer?.text),
    h(
      "div.buttons",
      {},
      button(buttonLabel() + takes, () => press(), props),
      scoreButton(),
    ),
  );
}

function verdictView({ tone, headline, text, at, time, facts = [], elsewhere, cures, fix }) {
  const all = [...cures, ...(fix ? [fix] : [])].map((cure) =>
    button(cure.label, () => apply(cure), { key: cure.label }),
  );
  const install = state.pulse?.downloads.find(({ name }) => name === "guardrail");
  if (at && tone === "bad") all.push(button("Show me", () => reveal(at)));
  return h(
    "div.verdict",
    { id: "verdict", class: tone, "aria-live": "polite" },
    h("p.headline", {}, icon(ICONS[tone]), h("b", {}, headline), time && h("span", {}, time)),
    facts.length > 0 &&
      h(
        "p.facts",
        {},
        facts.map((fact) => h("span", {}, fact)),
      ),
    text && h("p.reason", {}, text),
    tone === "waiting" && install && h("p.help", {}, install.text),
    elsewhere && h("p.help", {}, elsewhere),
    all.length > 0 && h("div.buttons", {}, all),
  );
}

async function apply(cure) {
  if (cure.fields) setFields(cure.fields);
  if (cure.draft) changeDraft(cure.draft);
  if (cure.settings) changeSettings(cure.settings);
  if (cure.open) openTab(cure.open);
  if (cure.call) await act(cure.call, cure.with);
  judge();
}

/** Queues the form's job through one of the calls that do. Resolves to the answer, or to null if it was refused. */
export async function press(name = "submit", values = {}) {
  if (isPressed || !form()) return null;
  if (Object.values(state.uploads).some((upload) => upload?.isUnderWay)) {
    return say({ tone: "bad", text: "A file is still uploading. Press again when it is here." });
  }
  const { tab } = state.view;
  isPressed = true;
  changeDraft({ model: draft().model || form().model }); // From now on it stays, whatever else is downloaded.
  try {
    const queued = await call(name, { ...asked(), ...values });
    if (name === "submit") noteFilm(tab, queued);
    followNewJobs(tab);
    state.root.querySelector("#stage")?.scrollIntoView({ block: "nearest", behavior: "smooth" }); // On a phone.
    await beat();
    if (queued.jobs.length) say({ tone: "good", text: queuedText(queued) });
    return queued;
  } catch (error) {
    unlessRefusal(error);
    if (error.field) reveal(error.field);
    return say({ tone: "bad", text: error.message, at: error.field });
  } finally {
    isPressed = false;
    update();
  }
}

export function queuedText({ jobs, ahead, notices = [] }) {
  const what = jobs.length > 1 ? `Queued ${jobs.length} jobs` : `Queued as job ${jobs[0]}`;
  return [ahead ? `${what}, behind ${counted(ahead, "other")}.` : `${what}.`, ...notices].join(" ");
}

function say(answer) {
  update({ answer });
  setTimeout(() => state.answer === answer && update({ answer: null }), ANSWER_MS);
  return null;
}
