// Small controls that every part of the page uses.

import { h } from "./dom.js";
import { icon } from "./icons.js";
import { setView } from "./remembering.js";
import { state } from "./store.js";

/** The second click of a double click does nothing: by then another row may lie under the pointer. */
export function button(label, onclick, { icon: name, look = "", isBare = false, repeats = false, ...props } = {}) {
  const once = (event) => (repeats || event.detail < 2) && onclick(event);
  const named = isBare ? { "aria-label": label, title: label } : {};
  const all = { type: "button", class: `${look} ${isBare ? "bare" : ""}`, onclick: once, ...named, ...props };
  return h("button.button", all, name && icon(name), !isBare && label);
}

export function link(label, href, { icon: name, look = "", ...props } = {}) {
  return h("a.button", { href, class: look, ...props }, name && icon(name), label);
}

/** One of a few. `choices` have a value, a label and perhaps a help. */
export function segments(label, choices, chosen, onchange, { name = label, look = "" } = {}) {
  const segment = ({ value, label, help }) =>
    h(
      "label",
      { key: value, title: help || null },
      h("input", { type: "radio", name, checked: value === chosen, onchange: () => onchange(value) }),
      h("span", {}, label),
    );
  return h("div.segments", { role: "radiogroup", "aria-label": label, class: look }, choices.map(segment));
}

export function select(choices, chosen, onchange, props = {}) {
  const options = choices.map(({ value, label }) => h("option", { key: value, value }, label));
  return h("select", { value: chosen, onchange: (event) => onchange(event.target.value), ...props }, options);
}

export const isOpen = (id, usually = false) => state.view.open[id] ?? usually;
export const setOpen = (id, open) => setView({ open: { ...state.view.open, [id]: open } });

/** `content` is called only while the fold is open. It stays as it was left. */
export function fold(id, label, content, { usually = false, note = "", look = "" } = {}) {
  const open = isOpen(id, usually);
  const onclick = (event) => {
    event.preventDefault();
    setOpen(id, !open);
  };
  const summary = h("summary", { onclick }, icon("right"), h("span", {}, label), note && h("small", {}, note));
  return h("details.fold", { key: id, open, class: look }, summary, open && h("div.folded", {}, content()));
}

/** Each share is from 0 to 1, and has its own colour. */
export function meter(label, ...shares) {
  const percent = (share) => Math.round(100 * Math.min(1, share));
  const props = { role: "progressbar", "aria-label": label, "aria-valuenow": percent(shares[0]) };
  const bars = shares.map((share) => h("i", { style: `width: ${100 * Math.min(1, share)}%` }));
  return h("div.meter", props, bars);
}

/** A box with a button, which Enter presses too. `submit` gets the text, and resolves to whether to empty the box. */
export function entry(label, action, submit, props = {}) {
  const onsubmit = async (event) => {
    event.preventDefault();
    const box = event.target.elements[0];
    if (await submit(box.value)) box.value = "";
  };
  const box = h("input", { type: "text", "aria-label": label, autocomplete: "off", ...props });
  return h("form.entry", { onsubmit }, box, h("button.button", {}, action));
}

export const counted = (count, word) => `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;
export const fileName = (path) => String(path).split(/[\\/]/).filter(Boolean).at(-1) ?? "";
export const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

/** Without letter case or accents, for searching. */
export const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
