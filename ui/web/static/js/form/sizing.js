// Shape, size and seconds. Choosing one empties the pixels or frames that would beat it.

import { segments } from "../controls.js";
import { h } from "../dom.js";
import { changeDraft, draft, form, setFields, typed } from "./draft.js";
import { labelled } from "./fields.js";

const KINDS = [
  { value: false, label: "Video" },
  { value: true, label: "Image" },
];

/** `more` stands beside the seconds. */
export function sizing(more) {
  const known = form().sizing;
  if (!known) return null;
  const shapes = known.shapes.map((value) => ({ value, label: value === "picture" ? "Its own" : value }));
  const sizes = known.sizes.map((value) => ({ value, label: value }));
  const choose = (name, beaten) => (value) => {
    setFields(Object.fromEntries(beaten.map((each) => [each, ""])));
    changeDraft({ [name]: value });
  };
  const part = (path, label, control, look) => labelled({ path, label }, control, { look });
  const sides = ["width", "height"];
  const isSized = !sides.some(typed);
  const chosen = (name) => (isSized && known[`${name}s`].includes(draft()[name]) ? draft()[name] : known[name]);
  const isStill = known.makesImages && (draft().is_still || String(typed("frames")) === "1");
  const seconds = h("input", {
    id: "field-seconds",
    inputmode: "decimal",
    autocomplete: "off",
    value: typed("frames") ? "" : draft().seconds,
    placeholder: known.seconds,
    oninput: ({ target }) => choose("seconds", ["frames"])(target.value),
  });
  return h(
    "div.sizing",
    {},
    known.makesImages && part("still", "Make", segments("Make", KINDS, isStill, choose("is_still", ["frames"]))),
    part("shape", "Shape", segments("Shape", shapes, chosen("shape"), choose("shape", sides))),
    sizes.length > 1 && part("size", "Size", segments("Size", sizes, chosen("size"), choose("size", sides))),
    !isStill && part("seconds", typed("shots")?.length ? "Seconds a shot" : "Seconds", seconds, "short"),
    more,
  );
}
