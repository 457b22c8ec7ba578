// A tab that makes something: the form, the stage and the panel.

import { h } from "../dom.js";
import { formColumn } from "../form/form.js";
import { launch } from "../form/launch.js";
import { storyboard } from "../form/storyboard.js";
import { panel } from "../panel/panel.js";
import { stage } from "../stage/stage.js";
import { strip } from "../stage/strip.js";

export function makingTab() {
  return h(
    "div.making",
    {},
    h("section.asking", { "aria-label": "Form" }, formColumn(), launch()),
    h("div.showing", {}, stage(), storyboard(), strip()),
    panel(),
  );
}
