// A film's shots as cards, to write, reorder and retake.

import { button, fold } from "../controls.js";
import { h } from "../dom.js";
import { notify } from "../following.js";
import { icon } from "../icons.js";
import { address } from "../server.js";
import { closeDialog, openDialog } from "../shell/dialog.js";
import { state } from "../store.js";
import { fieldAt, randomSeed, setFields, typed } from "./draft.js";
import { fieldsView, problemAt } from "./fields.js";
import { press } from "./launch.js";

const shots = () => typed("shots") ?? [];
const setShots = (next) => setFields({ shots: next.length ? next : "" });

function addShot() {
  setShots(shots().length ? [...shots(), {}] : [{}, {}]);
  requestAnimationFrame(() => [...state.root.querySelectorAll(".shot textarea")].at(-1)?.focus());
}

function removeShot(index) {
  const { tab } = state.view;
  const before = shots();
  setShots(before.toSpliced(index, 1));
  notify(`Shot ${index + 1} is removed.`, {
    action: { label: "Undo", run: () => setFields({ shots: before }, { tab }) },
  });
}

export const addShotButton = () =>
  !shots().length &&
  button("Add shots", addShot, { icon: "film", title: "A longer film, with a prompt for each shot" });

export function storyboard() {
  const field = fieldAt("shots");
  if (!field || !shots().length) return null;
  const isFull = shots().length >= (field.limits.max_length ?? Infinity);
  const add = button("Add a shot", addShot, { icon: "plus", look: "add", isBare: true, disabled: isFull });
  const cards = shots().map((shot, index) => card(shot, index, field.pictures[index]));
  return h("section.storyboard", { "aria-label": "Storyboard" }, cards, add);
}

function card(shot, index, made) {
  const path = `shots.${index}`;
  const name = `shot ${index + 1}`;
  const source = made ?? (shot.image && `input?path=${encodeURIComponent(shot.image)}`);
  const joint = index === 0 ? "" : shot.cut || shot.image ? "cut" : "goes on";
  const move = (step) =>
    setShots(
      shots()
        .with(index, shots()[index + step])
        .with(index + step, shot),
    );
  const retake = () => {
    setFields({ [`${path}.seed`]: randomSeed() });
    press("submit", { changes: {} });
  };
  const tool = (label, picture, onclick, disabled) => button(label, onclick, { icon: picture, isBare: true, disabled });
  const prompt = h("textarea", {
    "aria-label": `Prompt of ${name}`,
    value: shot.prompt,
    placeholder: typed("prompt") ?? "What happens",
    oninput: ({ target }) => setFields({ [`${path}.prompt`]: target.value }, { isTyping: true }),
  });
  return h(
    "article.shot",
    { "data-path": path, class: problemAt(path, true) ? "bad" : "" },
    h("div.picture", {}, source ? h("img", { src: address(source), alt: "" }) : icon("film"), h("b", {}, index + 1)),
    prompt,
    h(
      "div.buttons",
      {},
      h("small", {}, joint),
      tool(`Move ${name} earlier`, "left", () => move(-1), index === 0),
      tool(`Move ${name} later`, "right", () => move(1), index === shots().length - 1),
      tool(`Edit ${name}`, "sliders", () => shotDialog(index)),
      tool(`Retake ${name}`, "again", retake, !made),
      tool(`Remove ${name}`, "trash", () => removeShot(index)),
    ),
  );
}

export function shotDialog(index) {
  const id = `${state.view.tab}.in.shots.${index}`;
  openDialog(`Shot ${index + 1}`, () => {
    const fields = fieldAt("shots")?.items[index] ?? [];
    const isRare = ({ group, name }) => ["sampling", "weights", "more"].includes(group) && name !== "loras";
    return [
      h("p.help", {}, "What is left empty is as in the form."),
      fieldsView(fields.filter((field) => !isRare(field))),
      fold(id, "Sampling and weights", () => fieldsView(fields.filter(isRare))),
      h("div.buttons.at-end", {}, button("Done", closeDialog, { look: "primary" })),
    ];
  });
}

/** A film keeps its seed from its first job on, so that changing one shot leaves those before it as they are. */
export function noteFilm(tab, { jobs, seed }) {
  const made = state.drafts[tab].fields.shots?.map((shot, index) => ({ ...shot, _made: [jobs[0], index] }));
  if (made && fieldAt("shots")) setFields({ shots: made, seed: String(seed) }, { tab });
}
