// The panel's two drawings: the card's last minutes, and a job's phases against its budget.

import { h } from "../dom.js";

const WIDTH = 300;
const HEIGHT = 40;
const HEADROOM = 1.08;

/** The newest sample is at the right edge. Ours is at the bottom, so that it can be read against the prediction. */
export function usageChart({ length, ours, others, phases, plannedGib }, totalGib) {
  const x = (index) => (WIDTH * (length - ours.length + index)) / (length - 1);
  const y = (gib) => HEIGHT * Math.max(0, 1 - gib / totalGib);
  const area = (look, heights) => {
    const top = heights.map((gib, index) => `${x(index)},${y(gib)}`).join(" ");
    return heights.length > 1 && h("polygon", { class: look, points: `${x(0)},${HEIGHT} ${top} ${WIDTH},${HEIGHT}` });
  };
  const mark = (phase, index) =>
    phase && phase !== phases[index - 1] && h("path.phase", { d: `M${x(index)},0V${HEIGHT}` }, h("title", {}, phase));
  const label = `VRAM over the last minutes${plannedGib ? `; dashed: the predicted peak, ${plannedGib} GiB` : ""}`;
  return h(
    "svg.chart",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    h("title", {}, label),
    area(
      "others",
      others.map((gib, index) => gib + ours[index]),
    ),
    area("ours", ours),
    phases.map(mark),
    plannedGib > 0 && h("path.limit", { d: `M0,${y(plannedGib)}H${WIDTH}` }),
  );
}

/** A column's height is its phase's memory. Its width follows the root of its time, so that short ones still show. */
export function phaseChart({ phases, gib, budgetGib }) {
  const top = HEADROOM * Math.max(gib, budgetGib);
  const total = phases.reduce((sum, { seconds }) => sum + Math.sqrt(seconds), 0) || 1;
  const column = (phase) => {
    const style = `flex-grow: ${(100 * Math.sqrt(phase.seconds)) / total}; height: ${(100 * phase.gib) / top}%`;
    const title = `${phase.label}: ${phase.gib.toFixed(1)} GiB, ${phase.time}`;
    return h("i", { class: phase.gib > budgetGib ? "over" : "", style, title }, h("span", {}, phase.label));
  };
  const limit = h("hr", { style: `bottom: ${(100 * budgetGib) / top}%` });
  return h(
    "div.chart.phases",
    { role: "img", "aria-label": "Each step's VRAM against the budget" },
    phases.map(column),
    limit,
  );
}
