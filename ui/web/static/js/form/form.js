// The left column: the model, what to make, and the folds with everything else.

import { button, fold, setOpen } from "../controls.js";
import { h } from "../dom.js";
import { state } from "../store.js";
import { bringBack, draft, fieldAt, form, resetDraft, typed } from "./draft.js";
import { fieldView, fieldsView, problemAt } from "./fields.js";
import { modelChoice } from "./model-choice.js";
import { seedAndTakes } from "./seed.js";
import { sizing } from "./sizing.js";
import { addShotButton, shotDialog } from "./storyboard.js";
import { compareTool, controlsTool, folderTool } from "./tools.js";

const FOLDS = {
  controls: "Controls",
  size: "Pixels, frames and timing",
  finish: "Finish",
  loras: "LoRAs",
  sampling: "Sampling",
  output: "Output",
  weights: "Your own weights",
  more: "More",
};

/** The shots, the seed and the LoRAs have places of their own. A folder is seldom typed, so an empty one is folded away. */
function placeOf({ name, group, widget }) {
  if (widget === "folder" && !typed(name)) return "more";
  return ["shots", "seed", "loras"].includes(name) ? name : group;
}

const foldId = (place) => `${state.view.tab}.${place}`;

export function formColumn() {
  if (!form()) return h("div.fields", {});
  const at = (place) => form().fields.filter((field) => placeOf(field) === place);
  const folds = Object.entries(FOLDS).map(([place, label]) => at(place).length > 0 && foldOf(place, label, at(place)));
  return h(
    "div.fields",
    {},
    modelChoice(),
    fieldsView(at("prompt")),
    fieldsView(at("source")),
    sizing(at("shots").length > 0 && addShotButton()),
    fieldsView(at("main")),
    at("seed").map(seedAndTakes),
    h("div.folds", {}, folds, compareTool(), folderTool()),
    form().smallPrint && h("p.small-print", {}, form().smallPrint),
    h(
      "div.buttons",
      {},
      button("Reset the form", resetDraft, { look: "quiet" }),
      draft().previous && button("Bring back the last one", () => bringBack(state.view.tab), { look: "quiet" }),
    ),
  );
}

function foldOf(place, label, fields) {
  const hasProblem = fields.some(({ path }) => problemAt(path, true));
  const count = fields.flatMap(({ path }) => leaves(typed(path))).length;
  const note = hasProblem ? "needs a change" : count && `${count} set`;
  const isWhole = (field) => field.name === place && field.children;
  const content = () => [
    h(
      "div.field-grid",
      {},
      fields.map((field) => (isWhole(field) ? field.children.map(fieldView) : fieldView(field))),
    ),
    place === "controls" && controlsTool(),
  ];
  return fold(foldId(place), label, content, { usually: place === "controls", note, look: hasProblem ? "bad" : "" });
}

function leaves(value) {
  if (value === undefined) return [];
  if (Array.isArray(value)) return value;
  return value && typeof value === "object" ? Object.values(value).flatMap(leaves) : [value];
}

/** Opens whatever hides a field, and puts the focus in it. */
export function reveal(path) {
  const parts = path.split(".");
  const top = fieldAt(parts[0]);
  if (top?.name === "shots" && parts.length > 1) shotDialog(Number(parts[1]));
  else if (top) setOpen(foldId(placeOf(top)), true);
  else if (path === "budget") setOpen("memory", true);
  parts.forEach((_, index) => index && setOpen(foldId(`in.${parts.slice(0, index).join(".")}`), true));
  requestAnimationFrame(() => {
    const within = state.root.querySelector("dialog") ?? state.root;
    const nearestFirst = parts.map((_, index) => parts.slice(0, parts.length - index).join("."));
    const element = nearestFirst.map((each) => within.querySelector(`[data-path="${CSS.escape(each)}"]`)).find(Boolean);
    element?.scrollIntoView({ block: "center" });
    element?.querySelector("textarea, input, select, button")?.focus({ preventScroll: true });
  });
}
