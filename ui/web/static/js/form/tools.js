// Other ways to run the form: several values of one setting, every clip in a folder, one frame of the controls.

import { entry, fold, select } from "../controls.js";
import { h } from "../dom.js";
import { state, update } from "../store.js";
import { allFields, changeDraft, draft, fieldAt, typed } from "./draft.js";
import { labelled } from "./fields.js";
import { press } from "./launch.js";

const NUMBERS = ["number", "slider", "seed"];
const COMPARED_GROUPS = ["main", "source", "controls", "sampling", "weights"];

function remembered(name) {
  return { value: draft()[name], oninput: ({ target }) => changeDraft({ [name]: target.value }, { isTyping: true }) };
}

async function run(name, values) {
  await press(name, values);
  return false;
}

export function compareTool() {
  const choices = allFields()
    .filter(canVary)
    .map((field) => ({ value: field.path, label: fullLabel(field) }));
  if (!choices.length) return null;
  const isOffered = (path) => choices.some(({ value }) => value === path);
  const path = [draft().varied, "guidance", choices[0].value].find(isOffered);
  const varied = select(choices, path, (value) => changeDraft({ varied: value }), { id: "field-varied" });
  const values = { placeholder: "1, 3, 5", ...remembered("values") };
  return fold(`${state.view.tab}.compare`, "Compare settings", () => [
    labelled({ path: "varied", label: "Vary" }, varied),
    entry("Values to compare", "Compare", (text) => run("compare", { path, typed: text }), values),
    h("p.help", {}, "Two to four values. The results stand side by side, and share a seed."),
  ]);
}

function canVary({ widget, group, path }) {
  const parent = fieldAt(path.split(".").slice(0, -1).join("."));
  const isOff = parent?.group === "controls" && !(typed(parent.path) === undefined ? parent.usual : typed(parent.path));
  return NUMBERS.includes(widget) && COMPARED_GROUPS.includes(group) && !isOff && !path.startsWith("shots.");
}

function fullLabel({ path, label }) {
  const owner = path.split(".").slice(0, -1);
  const parent = fieldAt(owner.join("."))?.label ?? (owner.length && `LoRA ${Number(owner.at(-1)) + 1}`);
  return parent ? `${parent}: ${label}` : label;
}

export function folderTool() {
  if (state.view.tab !== "transfer") return null;
  const folder = { placeholder: "The folder's path", ...remembered("folder") };
  return fold("transfer.folder", "A whole folder of clips", () => [
    entry("Folder of clips", "Queue all", (path) => run("submit_folder", { folder: path }), folder),
    h("p.help", {}, "Each clip gets this form's settings. A text file of a clip's name holds its own prompt."),
  ]);
}

export function controlsTool() {
  if (!fieldAt("controls")) return null;
  const preview = async (frame) => {
    const answer = await press("preview_controls", { frame });
    update({ controlsPreview: answer?.jobs.length ? null : answer?.pictures });
  };
  return entry("Frame to preview", "Preview the controls", preview, { inputmode: "numeric", placeholder: "Frame 0" });
}
