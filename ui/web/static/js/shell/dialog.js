// One modal dialog at a time. One that is opened from another gives way to it again.

import { button } from "../controls.js";
import { h } from "../dom.js";
import { state, update } from "../store.js";

/** `content` is a view, drawn again with the rest of the page. It gets an object to keep its own state in. */
export function openDialog(title, content, { look = "", onclose = () => {} } = {}) {
  update({ dialog: { title, content, look, onclose, own: {}, under: state.dialog } });
}

export function closeDialog() {
  state.root.querySelector("dialog")?.close(); // That gives the focus back to what had it.
  forget(state.dialog);
}

function forget(opened) {
  if (!opened || state.dialog !== opened) return;
  update({ dialog: opened.under });
  opened.onclose();
}

/** Resolves to whether the user agreed. */
export function confirmed(title, text, label) {
  return new Promise((resolve) => {
    const agree = () => {
      resolve(true);
      closeDialog();
    };
    const buttons = () => [button("Keep", closeDialog, { autofocus: true }), button(label, agree, { look: "danger" })];
    const content = () => [h("p", {}, text), h("div.buttons.at-end", {}, buttons())];
    openDialog(title, content, { look: "narrow", onclose: () => resolve(false) });
  });
}

export function dialog() {
  const opened = state.dialog;
  if (!opened) return null;
  const props = {
    key: opened.title,
    class: opened.look,
    "aria-label": opened.title,
    mounted: (element) => element.showModal(),
    onclose: () => forget(opened),
    onmousedown: (event) => event.target === event.currentTarget && closeDialog(),
  };
  const close = button("Close", closeDialog, { icon: "close", isBare: true });
  const heading = h("header", {}, h("h2", {}, opened.title), close);
  return h("dialog", props, h("div.dialog-body", {}, heading, opened.content(opened.own)));
}
