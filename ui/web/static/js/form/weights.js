// A field that names weights: one of the files in the added folders, a typed path, or a method that needs no file.

import { button, fold, plain } from "../controls.js";
import { h } from "../dom.js";
import { act, openTab } from "../following.js";
import { closeDialog, openDialog } from "../shell/dialog.js";
import { state, update } from "../store.js";
import { fieldAt, form, setFields, typed } from "./draft.js";
import { box, choice, labelled } from "./fields.js";

export function weightsField(field) {
  if (field.choices.length) return methodOrFile(field);
  return labelled(field, h("div.entry", {}, box(field), browseButton(field)), { look: "wide" });
}

function methodOrFile(field) {
  const isMethod = field.choices.some(({ value }) => value === typed(field.path));
  const props = { id: null, "aria-label": `${field.label}: your own file`, placeholder: "Its path" };
  const own = () => h("div.entry", {}, box(field, isMethod ? { ...props, value: "" } : props), browseButton(field));
  const usually = Boolean(typed(field.path)) && !isMethod;
  const folded = fold(`${state.view.tab}.own.${field.path}`, "A file of your own", own, { usually, look: "inner" });
  return h("div.field.wide", { key: field.path }, choice(field), folded);
}

function browseButton(field) {
  return button(`Browse for ${field.label}`, () => browseDialog(field), { icon: "folder", isBare: true });
}

async function browseDialog(field) {
  const files = await act("weight_files", { name: field.name, model: form().model });
  if (!files) return;
  const use = ({ path, otherHalf }) => {
    const second = `${field.path}_2`;
    setFields({ [field.path]: path, ...(otherHalf && fieldAt(second) && !typed(second) && { [second]: otherHalf }) });
    closeDialog();
  };
  const row = (file) =>
    h(
      "button.model",
      { key: file.path, onclick: () => use(file) },
      h("span.words", {}, h("b", {}, file.name), h("small", {}, file.facts)),
    );
  openDialog(field.label, (own) => [
    searchBox(own, "Search files"),
    h("div.rows", {}, matching(files, own, ({ name, facts }) => `${name} ${facts}`).map(row)),
    !files.length && nothingFound(`None of your folders has such a file for ${form().label}.`),
  ]);
}

export function searchBox(own, label) {
  const oninput = ({ target }) => {
    own.search = target.value;
    update();
  };
  return h("input", { type: "search", "aria-label": label, placeholder: label, autofocus: true, oninput });
}

export function matching(items, { search = "" }, textOf) {
  const words = plain(search).split(/\s+/);
  return items.filter((item) => words.every((word) => plain(textOf(item)).includes(word)));
}

export function nothingFound(text) {
  const go = () => {
    closeDialog();
    openTab("models");
  };
  return h("div.nothing", {}, h("p", {}, text), button("Add a folder", go, { icon: "folder" }));
}
