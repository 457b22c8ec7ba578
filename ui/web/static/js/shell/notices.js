// What must be seen from any tab: a lost server, a job that failed, and the answer to a button.

import { button, link } from "../controls.js";
import { h } from "../dom.js";
import { openTab } from "../following.js";
import { icon } from "../icons.js";
import { setView } from "../remembering.js";
import { address } from "../server.js";
import { pick } from "../stage/choosing.js";
import { TAB_LABELS, state, update } from "../store.js";

export function banners() {
  if (state.link === "logged out") {
    return h("div.banner.bad", { role: "alert" }, "Your login has ended.", link("Log in again", address("..")));
  }
  if (state.link === "lost") {
    const text = "Shoehorn does not answer. If it was stopped, start it again: this page will carry on.";
    return h("div.banner.bad", { role: "alert" }, text);
  }
  if (state.trouble) return h("div.banner.bad", { role: "alert" }, state.trouble);
  return state.demoNotice && h("div.banner", { id: "demo" }, `${state.demoNotice} Only the starter is trained.`);
}

export function notices() {
  const unseen = state.failures.filter(({ id, finished }) => finished > state.view.seenUntil && !isOnStage(id));
  return h("div.notices", { "aria-live": "polite" }, unseen.map(failure), state.notice && notice(state.notice));
}

const isOnStage = (id) => state.staged.some((job) => job.id === id);

export function markSeen({ finished }) {
  if (finished > state.view.seenUntil) setView({ seenUntil: finished });
}

function failure(job) {
  const show = () => {
    openTab(job.tab);
    pick(job.id);
  };
  return h(
    "div.notice.bad",
    { key: job.id },
    icon("alert"),
    h("p", {}, h("b", {}, `Job ${job.id} failed in ${TAB_LABELS[job.tab]}. `), job.error),
    button("Show", show),
    button("Dismiss", () => markSeen(job), { icon: "close", isBare: true }),
  );
}

function notice({ text, tone, action }) {
  const close = () => update({ notice: null });
  const act = () => {
    close();
    action.run();
  };
  return h(
    "div.notice",
    { class: tone },
    icon(tone === "bad" ? "alert" : "check"),
    h("p", {}, text),
    action && button(action.label, act),
    button("Dismiss", close, { icon: "close", isBare: true }),
  );
}
