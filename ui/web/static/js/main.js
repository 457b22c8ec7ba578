// Draws the studio inside Gradio's component. The shadow root keeps the two apart in their styles.

import { h, keepingFocus, patch } from "./dom.js";
import { follow, refreshAll } from "./following.js";
import { onDrop, onPaste } from "./form/files.js";
import { press } from "./form/launch.js";
import { fillForms } from "./panel/presets.js";
import { remember } from "./remembering.js";
import { address, call } from "./server.js";
import { dialog } from "./shell/dialog.js";
import { header } from "./shell/header.js";
import { banners, notices } from "./shell/notices.js";
import { TAB_LABELS, drawWith, hasForm, state, update } from "./store.js";
import { historyTab } from "./tabs/history.js";
import { makingTab } from "./tabs/making.js";
import { modelsTab } from "./tabs/models.js";

const TABS = { history: historyTab, models: modelsTab };

export async function mount(host, { styles, hasLogin }) {
  const element = host.appendChild(document.createElement("div"));
  const root = element.attachShadow({ mode: "open" });
  const [opening] = await Promise.all([call("opening"), ...styles.map((name) => loadStyle(root, name))]);
  const view = { open: {}, picked: {}, seenUntil: opening.now, ...opening.view };
  if (!(view.tab in TAB_LABELS)) view.tab = "video";
  const container = root.appendChild(document.createElement("div"));
  drawWith(() => keepingFocus(root, () => patch(container, [studio()])));
  update({ ...opening, view, hasLogin, root });
  remember("view"); // From now on, a job that fails while the page is closed is shown at the next visit.
  if (opening.hasNewFlags) fillForms(state.settings.preset);
  remember("memory");
  listen(root);
  refreshAll();
  follow();
}

function loadStyle(root, name) {
  const link = Object.assign(document.createElement("link"), { rel: "stylesheet", href: address(`static/${name}`) });
  return new Promise((resolve) => root.appendChild(Object.assign(link, { onload: resolve, onerror: resolve })));
}

function studio() {
  const { tab } = state.view;
  const props = { key: tab, role: "tabpanel", id: "tab", "aria-label": TAB_LABELS[tab] };
  return h("div.studio", {}, header(), banners(), h("div.tab", props, (TABS[tab] ?? makingTab)()), notices(), dialog());
}

function listen(root) {
  addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && hasForm() && !event.repeat) {
      event.preventDefault();
      press();
    }
  });
  addEventListener("paste", onPaste);
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("drop", onDrop);
  document.addEventListener("visibilitychange", () => {
    if (document.visibilityState === "hidden") root.querySelectorAll("video").forEach((video) => video.pause());
  });
}
