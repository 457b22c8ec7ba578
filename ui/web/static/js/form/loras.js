// The LoRAs in use, and the library that they are taken from. A pair of files for two experts is one entry.

import { button, entry, fileName } from "../controls.js";
import { h } from "../dom.js";
import { icon } from "../icons.js";
import { address } from "../server.js";
import { closeDialog, openDialog } from "../shell/dialog.js";
import { state, update } from "../store.js";
import { form, setFields, typed } from "./draft.js";
import { fieldsView, labelled, problemAt, tickBox } from "./fields.js";
import { matching, nothingFound, searchBox } from "./weights.js";

const library = () => state.catalogue?.loras ?? [];
const inUse = (field) => typed(field.path) ?? [];
const holds = (lora, path) => lora.items.some((item) => item.path === path);
const setItems = (field, items) => setFields({ [field.path]: items.length ? items : "" });
const remove = (field, lora) =>
  setItems(
    field,
    inUse(field).filter(({ path }) => !holds(lora, path)),
  );
const add = (field, items) => setItems(field, [...inUse(field), ...items]);

export function lorasField(field) {
  const byPath = (path) => ({ name: fileName(path ?? ""), items: [{ path }], triggerWords: [] });
  const entries = new Set(inUse(field).map(({ path }) => library().find((lora) => holds(lora, path)) ?? byPath(path)));
  const browse = button("Add a LoRA", () => libraryDialog(field), { icon: "plus" });
  return labelled(field, [[...entries].map((lora) => used(field, lora)), browse], { look: "wide", hasLabel: false });
}

function used(field, lora) {
  const indices = [...inUse(field).keys()].filter((index) => holds(lora, inUse(field)[index].path));
  const isPair = indices.length > 1;
  const controlsOf = (index) => {
    const fields = (field.items[index] ?? []).filter(({ name }) => (isPair ? name === "strength" : name !== "path"));
    const expert = lora.items[0].path === inUse(field)[index].path ? "high" : "low"; // The high half is first.
    return fields.map((each) => ({ ...each, help: "", label: isPair ? `Strength, ${expert} noise` : each.label }));
  };
  const problem = indices
    .map((index) => problemAt(`${field.path}.${index}.path`) ?? problemAt(`${field.path}.${index}`))
    .find(Boolean);
  const drop = button(`Remove ${lora.name}`, () => remove(field, lora), { icon: "close", isBare: true });
  return h(
    "div.item",
    { "data-path": `${field.path}.${indices[0]}` },
    h(
      "div.lora",
      {},
      picture(lora),
      h("span.words", {}, h("b", { title: lora.name }, lora.name), triggers(lora)),
      drop,
    ),
    fieldsView(indices.flatMap(controlsOf)),
    problem && h("p.problem", {}, problem),
  );
}

function picture({ picture: path }) {
  const src = path && address(`input?path=${encodeURIComponent(path)}`);
  return h("span.picture", {}, icon("sliders"), src && h("img", { src, alt: "", loading: "lazy" }));
}

function triggers({ triggerWords }) {
  const { path } = form().fields.find(({ group }) => group === "prompt");
  const append = (word) => setFields({ [path]: [typed(path)?.trimEnd(), word].filter(Boolean).join(" ") });
  const chip = (word) => button(word, () => append(word), { look: "chip", title: "Add to the prompt" });
  return triggerWords.length > 0 && h("span.buttons", {}, triggerWords.map(chip));
}

function libraryDialog(field) {
  const fits = (lora) => lora.models.includes(form().model);
  const row = (lora) => {
    const isUsed = inUse(field).some(({ path }) => holds(lora, path));
    const id = `lora-${library().indexOf(lora)}`;
    const toggle = () => (isUsed ? remove(field, lora) : add(field, lora.items));
    const words = [h("b", {}, lora.name), h("small", {}, lora.facts), lora.note && h("small.problem", {}, lora.note)];
    return h(
      "div.lora",
      { key: lora.items[0].path },
      picture(lora),
      h("span.words", {}, h("label.words", { for: id }, words), triggers(lora)),
      button(isUsed ? "In use" : "Use", toggle, {
        id,
        "aria-label": isUsed ? "In use" : "Use",
        icon: isUsed && "check",
        "aria-pressed": isUsed,
        disabled: !fits(lora),
      }),
    );
  };
  const usePath = (path) => {
    if (path.trim()) add(field, [{ path: path.trim() }]);
    closeDialog();
  };
  openDialog("LoRA library", (own) => {
    const listed = library().filter((lora) => own.showsAll || fits(lora));
    const showAll = (checked) => {
      own.showsAll = checked;
      update();
    };
    return [
      searchBox(own, "Search names and trigger words"),
      tickBox(null, "Also those for other models", own.showsAll, showAll),
      h("div.rows", {}, matching(listed, own, (lora) => [lora.name, ...lora.triggerWords].join(" ")).map(row)),
      !listed.length && nothingFound(`None of your folders has a LoRA for ${form().label}.`),
      entry("Path of a LoRA", "Add", usePath, { placeholder: "Or the path of a LoRA" }),
    ];
  });
}
