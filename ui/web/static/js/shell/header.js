// The name, the tabs, the queue's state and the presets.

import { select } from "../controls.js";
import { h } from "../dom.js";
import { openTab } from "../following.js";
import { pickGpu, presetChoice } from "../panel/presets.js";
import { address } from "../server.js";
import { TAB_LABELS, state } from "../store.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

export function header() {
  const { gpus, settings, hasLogin } = state;
  return h(
    "header.header",
    {},
    h("h1", {}, h("img", { src: address("static/logo.svg"), alt: "" }), h("span", {}, "Shoehorn")),
    h("nav.tabs", { role: "tablist", onkeydown: stepTabs }, Object.keys(TAB_LABELS).map(tab)),
    h(
      "div.machine",
      {},
      gpus.length > 0 && select(gpus, settings.gpu, pickGpu, { "aria-label": "GPU" }),
      presetChoice(),
      hasLogin && h("a.logout", { href: address("../logout?all_session=false") }, "Log out"),
    ),
  );
}

function tab(name) {
  const isOpen = name === state.view.tab;
  const props = { role: "tab", "aria-selected": isOpen, "aria-controls": "tab", tabindex: isOpen ? 0 : -1 };
  const count = { history: state.pulse?.work?.count, models: state.pulse?.downloads.length }[name];
  const look = name === "history" && state.pulse?.isPaused ? "paused" : "";
  const badge = count > 0 && h("span.count", { class: look, "aria-hidden": true }, count);
  return h("button", { ...props, onclick: () => openTab(name) }, TAB_LABELS[name], badge);
}

function stepTabs(event) {
  if (!(event.key in STEPS)) return;
  const names = Object.keys(TAB_LABELS);
  const index = (names.indexOf(state.view.tab) + STEPS[event.key] + names.length) % names.length;
  event.currentTarget.children[index].focus();
  openTab(names[index]);
}
