// The stage: examples while it is empty, and then a job from waiting to done.

import { button, meter } from "../controls.js";
import { h } from "../dom.js";
import { act } from "../following.js";
import { form, setFields } from "../form/draft.js";
import { icon } from "../icons.js";
import { address } from "../server.js";
import { state, update } from "../store.js";
import { actions } from "./actions.js";
import { canStandTogether, pick } from "./choosing.js";
import { player, tiles } from "./player.js";
import { isEditingScore, scoreEditor } from "./score-editor.js";

export function stage() {
  const { staged, controlsPreview } = state;
  if (isEditingScore()) return [screen(scoreEditor(), "plain")];
  if (controlsPreview) {
    const close = button("Close the preview", () => update({ controlsPreview: null }), {
      icon: "close",
      look: "corner",
    });
    return [screen([tiles(controlsPreview), close])];
  }
  if (staged.length > 1) return [screen(sideBySide(staged))];
  if (staged.length) return [screen(jobView(staged[0])), actions(staged[0], togetherButton(staged[0]))];
  return [screen(state.strips[state.view.tab] && examples(), "plain")];
}

function togetherButton(job) {
  return canStandTogether(job) && button("Side by side", () => pick(job.id), { icon: "compare" });
}

const screen = (content, look = "") => h("section.stage", { id: "stage", class: look, "aria-label": "Stage" }, content);

function examples() {
  const firstText = (fields) => Object.values(fields).find((value) => typeof value === "string");
  const example = (fields) => h("button.example", { onclick: () => setFields(fields) }, firstText(fields));
  const all = form()?.examples ?? [];
  return h(
    "div.empty",
    {},
    icon(state.view.tab === "music" ? "music" : "film"),
    h("h2", {}, "Your result appears here"),
    h(
      "p.help",
      {},
      all.length ? "Fill in the form, or start from an example." : "Fill in the form, and press its button.",
    ),
    h("div.examples", {}, all.map(example)),
  );
}

function sideBySide(jobs) {
  const cell = (job) => {
    const open = button(job.label, () => pick(job.id, true), {
      look: "chip",
      title: "Show it alone, with its buttons",
    });
    return h("figure", { key: job.id }, jobView(job, { isOneOfSeveral: true }), h("figcaption", {}, open));
  };
  return h("div.side-by-side", { "data-count": jobs.length }, jobs.map(cell));
}

/** One of several is silent, and has no buttons. */
export function jobView(job, { isOneOfSeveral = false } = {}) {
  if (job.status === "done" && !job.isMissing) return player(job, isOneOfSeveral);
  if (!job.finished) return progress(job, isOneOfSeveral);
  const [heading, text] = {
    done: ["Its file has been moved or deleted", "Run it again to have it back."],
    failed: [`Job ${job.id} failed`, job.error],
    cancelled: [`Job ${job.id} was cancelled`, ""],
  }[job.status];
  const look = job.status === "cancelled" ? "" : "bad";
  return h(
    "div.empty",
    { key: job.id, class: look },
    icon(look ? "alert" : "stop"),
    h("h2", {}, heading),
    h("p", {}, text),
  );
}

function progress(job, isOneOfSeveral) {
  const { running, isPaused } = state.pulse ?? {};
  const live = running?.id === job.id ? running : null;
  const waiting = isPaused ? "The queue is paused" : running ? "Waiting for its turn" : "Starting";
  const heading = job.status === "cancelling" ? "Cancelling" : (live?.phase ?? waiting);
  const detail = live ? [live.detail, live.left] : [job.time && `It will take about ${job.time}`];
  const resume = isPaused && button("Resume the queue", () => act("pause", { is_paused: false }), { icon: "play" });
  return h(
    "div.working",
    { key: job.id, class: isPaused ? "" : "moving" },
    live?.preview && h("img", { src: address(live.preview), alt: "Preview" }),
    h(
      "div.progress",
      {},
      h("div.spread", {}, h("h2", {}, heading), live && h("b", {}, `${Math.floor(100 * live.fraction)}%`)),
      meter("Progress", live?.fraction ?? 0),
      h(
        "div.spread",
        {},
        h("p", {}, detail.filter(Boolean).join(" · ")),
        !isOneOfSeveral &&
          h(
            "div.buttons",
            {},
            resume,
            button("Cancel", () => act("cancel", { job: job.id }), { icon: "stop" }),
          ),
      ),
    ),
  );
}
