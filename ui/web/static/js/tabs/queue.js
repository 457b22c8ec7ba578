// The queue as a list. Each row has its own buttons.

import { button, counted, meter } from "../controls.js";
import { h } from "../dom.js";
import { act } from "../following.js";
import { thumbnail } from "../stage/thumbnail.js";
import { state } from "../store.js";

export function queueList(jobs) {
  const { work, isPaused } = state.pulse ?? {};
  const summary = work ? [counted(work.count, "job"), work.time && `about ${work.time} left`] : ["Nothing is waiting"];
  const toggle = () => act("pause", { is_paused: !isPaused });
  const waiting = jobs.filter(({ status }) => status === "queued");
  return h(
    "section.queue",
    { id: "queue", "aria-label": "Queue" },
    h(
      "div.spread",
      {},
      h(
        "div.words",
        {},
        h("h2", {}, isPaused ? "Queue, paused" : "Queue"),
        h("small", {}, summary.filter(Boolean).join(" · ")),
      ),
      button(isPaused ? "Resume" : "Pause", toggle, {
        icon: isPaused ? "play" : "pause",
        look: isPaused ? "primary" : "",
      }),
    ),
    h(
      "ol",
      {},
      jobs.map((job) => row(job, waiting)),
    ),
  );
}

function row(job, waiting) {
  const live = state.pulse?.running?.id === job.id ? state.pulse.running : null;
  const tool = (label, icon, name, values, disabled) =>
    button(`${label} job ${job.id}`, () => act(name, { job: job.id, ...values }), { icon, isBare: true, disabled });
  const tools =
    job.status === "queued"
      ? [
          tool("Bring forward", "up", "move", { step: -1 }, job === waiting[0]),
          tool("Put back", "down", "move", { step: 1 }, job === waiting.at(-1)),
          tool("Remove", "close", "withdraw"),
        ]
      : tool("Cancel", "stop", "cancel");
  const facts = live ? [live.phase, live.left] : [job.label, job.time, job.model];
  const words = [
    h("b", { title: job.title }, job.title || job.model),
    h("small", {}, facts.filter(Boolean).join(" · ")),
  ];
  return h(
    "li",
    { key: job.id },
    thumbnail(job),
    h("div.words", {}, words, live && meter("Progress", live.fraction)),
    h("div.buttons", {}, tools),
  );
}
