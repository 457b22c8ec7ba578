// A tab's waiting and recent jobs in a row, and how far a group of them has come.

import { button, meter } from "../controls.js";
import { h } from "../dom.js";
import { act } from "../following.js";
import { state } from "../store.js";
import { pick } from "./choosing.js";
import { jobName, thumbnail } from "./thumbnail.js";

export function strip() {
  const { unfinished = [], ended = [], group } = state.strips[state.view.tab] ?? {};
  const jobs = [...unfinished.toReversed(), ...ended];
  const item = (job) => {
    const isShown = state.staged.some(({ id }) => id === job.id);
    const props = { key: job.id, title: job.title, "aria-label": jobName(job), "aria-current": isShown };
    return h("button", { ...props, onclick: () => pick(job.id, true) }, thumbnail(job));
  };
  return [
    group && groupProgress(group),
    jobs.length > 0 && h("nav.strip", { "aria-label": "Recent jobs" }, jobs.map(item)),
  ];
}

function groupProgress({ name, size, left }) {
  return h(
    "div.group-progress",
    {},
    h("span", {}, `${size - left} of ${size} have ended`),
    meter("Jobs that have ended", (size - left) / size),
    button("Stop the rest", () => act("cancel_group", { name }), { look: "quiet" }),
  );
}
