// Draws a score as sheet music. abcjs is half a megabyte, so it is fetched when the first score is shown.

import { h } from "../dom.js";
import { address } from "../server.js";

const LAYOUT = {
  responsive: "resize",
  staffwidth: 620,
  wrap: { minSpacing: 1.6, maxSpacing: 2.7, preferredMeasuresPerLine: 4 },
};
const drawn = new WeakMap();
let loading;

function library() {
  loading ??= new Promise((onload) => {
    const src = address("static/vendor/abcjs-basic-min.js");
    document.head.append(Object.assign(document.createElement("script"), { src, onload }));
  });
  return loading;
}

/** The score is drawn as SVG, so none of it is ever read as HTML. */
export function notation(text) {
  const updated = async (element) => {
    if (drawn.get(element) === text) return;
    drawn.set(element, text);
    await library();
    if (drawn.get(element) === text) window.ABCJS.renderAbc(element, text, LAYOUT);
  };
  return h("div.notation", { updated });
}
