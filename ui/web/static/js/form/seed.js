// The seed, which can be kept or rolled, and the number of takes.

import { button, select } from "../controls.js";
import { h } from "../dom.js";
import { state } from "../store.js";
import { changeDraft, draft, randomSeed, setFields, typed } from "./draft.js";
import { box, labelled } from "./fields.js";

export function seedAndTakes(field) {
  const isKept = typed("seed") != null;
  const keep = () => setFields({ seed: isKept ? "" : String(state.staged[0]?.seed ?? randomSeed()) });
  const seed = h(
    "div.entry",
    {},
    box(field, { inputmode: "numeric", placeholder: "New each time" }),
    button("Keep the seed", keep, { icon: "lock", isBare: true, "aria-pressed": isKept }),
    button("Roll a seed", () => setFields({ seed: randomSeed() }), { icon: "dice", isBare: true, repeats: true }),
  );
  const counts = Array.from({ length: state.maxTakes }, (_, index) => ({ value: index + 1, label: index + 1 }));
  const takes = select(counts, draft().takes, (count) => changeDraft({ takes: Number(count) }), { id: "field-takes" });
  return h(
    "div.sizing",
    {},
    labelled(field, seed, { help: "" }),
    labelled({ path: "takes", label: "Takes" }, takes, { look: "short" }),
  );
}
