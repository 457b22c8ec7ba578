// A control for each kind of field that a request describes.

import { button, fold, segments, select } from "../controls.js";
import { h } from "../dom.js";
import { state } from "../store.js";
import { setFields, typed, valueAt, verdict } from "./draft.js";
import { fileField } from "./files.js";
import { lorasField } from "./loras.js";
import { scoreField } from "../stage/score-editor.js";
import { weightsField } from "./weights.js";

const MOST_SEGMENT_LETTERS = 34;
const AUTOMATIC = { value: "", label: "Auto" };

export const idOf = (field) => `field-${field.path}`;
export const fieldsView = (fields) => fields.length > 0 && h("div.field-grid", {}, fields.map(fieldView));

export function fieldView(field) {
  const byName = { loras: lorasField }[field.name];
  const files = { picture: fileField, clip: fileField, sound: fileField, file: fileField, folder: fileField };
  const others = { score: scoreField, weights: weightsField, lora: weightsField, ...files };
  if (field.widget === "line" && field.group === "prompt") return text(field);
  return (byName ?? WIDGETS[field.widget] ?? others[field.widget] ?? line)(field);
}

/** The message about this field, or with `orInside` about any of its parts. */
export function problemAt(path, orInside = false) {
  const refusal = state.answer?.tone === "bad" ? state.answer : verdict()?.tone === "bad" ? verdict() : null;
  const isAbout = refusal?.at === path || (orInside && refusal?.at?.startsWith(`${path}.`));
  return isAbout ? refusal.text : null;
}

/** A control with its label, its help and its problem. */
export function labelled(field, control, { look = "", help = field.help, hasLabel = true, orInside = false } = {}) {
  const problem = state.uploads[field.path]?.error ?? problemAt(field.path, orInside);
  const unit = field.unit && h("small", {}, field.unit);
  return h(
    "div.field",
    { key: field.path, "data-path": field.path, class: `${look} ${problem ? "bad" : ""}` },
    hasLabel && h("div.label", {}, h("label", { for: idOf(field) }, field.label), unit),
    control,
    problem ? h("p.problem", {}, problem) : help && h("p.help", {}, help),
  );
}

/** What the job will use while the field is empty: from the plan if there is one, or else from the preset. */
function inGrey(field) {
  const planned = valueAt(verdict()?.filled, field.path);
  const value = (typed(field.path) === null ? planned : (planned ?? field.usual)) ?? "";
  return value === "…" ? "" : Array.isArray(value) ? value.join(", ") : String(value);
}

export function box(field, props = {}, tag = "input") {
  const value = typed(field.path);
  const isProse = tag === "textarea";
  const oninput = (event) => setFields({ [field.path]: event.target.value }, { isTyping: isProse });
  const text = Array.isArray(value) ? value.join(", ") : value;
  const shown = {
    id: idOf(field),
    value: text,
    placeholder: inGrey(field),
    autocomplete: "off",
    spellcheck: String(isProse),
  };
  return h(tag, { ...shown, "aria-invalid": Boolean(problemAt(field.path)), oninput, ...props });
}

const line = (field) => labelled(field, box(field), { look: "wide" });

function text(field) {
  const isInFront = field.group === "prompt";
  const hint = isInFront && !field.path.includes(".") ? { placeholder: field.help || "Describe what to make" } : {};
  const help = isInFront ? "" : field.help;
  return labelled(field, box(field, hint, "textarea"), { look: isInFront ? "wide prose" : "wide", help });
}

function number(field) {
  const props = { inputmode: "decimal", title: field.help || null };
  return labelled(field, box(field, props), { look: field.help ? "wide inline" : "" });
}

function slider(field) {
  const { ge, gt, le, lt } = field.limits;
  const max = le ?? lt ?? 1;
  const value = String(typed(field.path) ?? inGrey(field)).replace(",", ".");
  const oninput = (event) => setFields({ [field.path]: event.target.value });
  const range = { type: "range", min: ge ?? gt ?? 0, max, step: max > 2 ? 0.25 : 0.05, value, oninput };
  const both = [h("input", { ...range, "aria-hidden": true, tabindex: -1 }), box(field, { inputmode: "decimal" })];
  return labelled(field, h("div.slider", {}, both), { look: "wide" });
}

export function tickBox(id, label, checked, onchange) {
  const input = h("input", { id, type: "checkbox", checked, onchange: (event) => onchange(event.target.checked) });
  return h("label.switch", {}, input, h("span", {}, label));
}

function onOff(field) {
  const isOn = typed(field.path) ?? field.usual ?? valueAt(verdict()?.filled, field.path);
  const control = tickBox(idOf(field), field.label, isOn, (checked) => setFields({ [field.path]: checked }));
  return labelled(field, control, { look: "wide", hasLabel: false });
}

export function choice(field) {
  const choices = field.usual == null ? [AUTOMATIC, ...field.choices] : field.choices;
  const chosen = String(typed(field.path) ?? (field.usual == null ? "" : inGrey(field)));
  const beaten = field.name === "resolution" ? { width: "", height: "" } : {};
  const onchange = (value) => setFields({ ...beaten, [field.path]: value });
  const isShort = choices.length <= 5 && choices.map(({ label }) => label).join("").length <= MOST_SEGMENT_LETTERS;
  const isBeaten = Object.keys(beaten).some((name) => typed(name));
  const control = isShort
    ? segments(field.label, choices, isBeaten ? null : chosen, onchange, { name: field.path })
    : select(choices, chosen, onchange, { id: idOf(field) });
  const words = choices.find(({ value }) => value === chosen)?.help;
  return labelled(field, control, { look: "wide", help: words ? words[0].toUpperCase() + words.slice(1) : field.help });
}

const innerFold = (field, label, children) =>
  fold(`${state.view.tab}.in.${field.path}`, label, () => fieldsView(children), { look: "inner" });

/** An object in front is spread out, and one that can be off has a switch. Any other is a fold. */
function object(field) {
  if (field.group === "main") return field.children.map(fieldView);
  if (field.group !== "controls" || !field.isOptional) {
    return labelled(field, innerFold(field, field.label, field.children), { look: "wide", hasLabel: false, help: "" });
  }
  const isOn = Boolean(typed(field.path) === undefined ? field.usual : typed(field.path));
  const [first, ...rest] = field.children;
  const more = innerFold(field, `More for ${field.label}`, rest);
  const parts = [
    tickBox(idOf(field), field.label, isOn, (checked) => setFields({ [field.path]: checked ? {} : null })),
    isOn && (first.widget === "slider" ? [fieldView(first), more] : fieldsView(field.children)),
  ];
  return labelled(field, parts, { look: `wide part ${isOn ? "on" : ""}`, hasLabel: false, help: isOn && field.help });
}

function list(field) {
  const items = typed(field.path) ?? [];
  const set = (next) => setFields({ [field.path]: next.length ? next : "" });
  const item = (fields, index) =>
    h(
      "div.item",
      {},
      fieldsView(fields),
      button("Remove", () => set(items.toSpliced(index, 1)), { look: "quiet" }),
    );
  const add = button("Add", () => set([...items, {}]), { icon: "plus" });
  return labelled(field, [field.items.slice(0, items.length).map(item), add], { look: "wide" });
}

/** A field that has no control, but came with restored settings. */
function kept(field) {
  const clear = button("Clear", () => setFields({ [field.path]: "" }));
  return labelled(field, h("div.entry", {}, h("code", {}, JSON.stringify(typed(field.path))), clear), { look: "wide" });
}

const WIDGETS = { line, text, number, slider, choice, list, kept, seed: number, switch: onOff, fields: object };
