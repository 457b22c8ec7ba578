// Shape, size and seconds. Choosing one empties the pixels or frames that would beat it.

import { segments } from "../controls.js";
import { h } from "../dom.js";
import { changeDraft, draft, form, setFields, typed, verdict } from "./draft.js";
import { labelled } from "./fields.js";

const KINDS = [
  { value: false, label: "Video" },
  { value: true, label: "Image" },
];

function plannedSeconds() {
  const { frames, fps } = verdict()?.filled ?? {};
  return frames > 1 && fps ? Number(((frames - 1) / fps).toFixed(1)) : null;
}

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
  const secondsLabel = typed("shots")?.length ? "Seconds a shot" : "Seconds";
  const seconds = h("input", {
    id: "field-seconds",
    inputmode: "decimal",
    autocomplete: "off",
    value: typed("frames") ? "" : draft().seconds,
    placeholder: plannedSeconds() ?? known.seconds,
    oninput: ({ target }) => choose("seconds", ["frames"])(target.value),
  });
  return h(
    "div.sizing",
    {},
    known.makesImages && part("still", "Make", segments("Make", KINDS, isStill, choose("is_still", ["frames"]))),
    shapes.length > 0 && part("shape", "Shape", segments("Shape", shapes, chosen("shape"), choose("shape", sides))),
    sizes.length > 1 && part("size", "Size", segments("Size", sizes, chosen("size"), choose("size", sides))),
    !isStill && known.hasSeconds && part("seconds", secondsLabel, seconds, "short"),
    more,
  );
}
