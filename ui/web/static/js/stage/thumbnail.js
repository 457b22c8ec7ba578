// A job's small picture, with a mark for its state.

import { h } from "../dom.js";
import { KIND_ICONS, icon } from "../icons.js";
import { address } from "../server.js";
import { state } from "../store.js";

const STATE_ICONS = { queued: "clock", cancelling: "stop", cancelled: "stop", failed: "alert" };

export function thumbnail(job) {
  const live = state.pulse?.running?.id === job.id ? state.pulse.running : null;
  const src = job.thumbnail && address(job.thumbnail);
  const caption = live ? `${Math.floor(100 * live.fraction)}%` : job.length;
  return h(
    "span.picture",
    { class: `${live ? "running" : job.status} of-${job.kind}` },
    icon((!live && STATE_ICONS[job.status]) || KIND_ICONS[job.kind]),
    src && h("img", { key: src, src, alt: "", loading: "lazy", onerror: ({ target }) => (target.hidden = true) }),
    caption && h("small", {}, caption),
    job.isFavourite && h("i", {}, icon("star")),
  );
}

export const jobName = ({ id, status, label, title }) => [`Job ${id}`, status, label, title].filter(Boolean).join(", ");
