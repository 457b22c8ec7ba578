// A job's actions beside its clip: one line for each number, with the playing moment marked.

import { h } from "../dom.js";
import { state } from "../store.js";

const WIDTH = 200;
const HEIGHT = 24;

/** `series` have a name and values. Each has its own scale, since metres and angles stand side by side. */
export function actionPlot(series) {
  return h("div.plot", { role: "group", "aria-label": "Actions" }, series.map(row));
}

function row({ name, values }) {
  const least = Math.min(...values);
  const most = Math.max(...values);
  const x = (index) => (WIDTH * index) / Math.max(1, values.length - 1);
  const y = (value) => (most > least ? 2 + ((HEIGHT - 4) * (most - value)) / (most - least) : HEIGHT / 2);
  const now = Math.round((state.playedShare || 0) * (values.length - 1));
  const drawing = h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
    h("polyline", { points: values.map((value, index) => `${x(index)},${y(value)}`).join(" ") }),
    h("path", { d: `M${x(now)},0V${HEIGHT}` }),
  );
  return h("div", {}, h("div.spread", {}, h("span", {}, name), h("b", {}, values[now].toPrecision(3))), drawing);
}
