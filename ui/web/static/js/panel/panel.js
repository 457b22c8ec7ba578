// The right column: the card's memory, the job's predicted peak, and the choices that change it.

import { button, fold, meter } from "../controls.js";
import { h } from "../dom.js";
import { act } from "../following.js";
import { changeSettings, form, verdict } from "../form/draft.js";
import { labelled } from "../form/fields.js";
import { state } from "../store.js";
import { phaseChart, usageChart } from "./charts.js";
import { presetTools } from "./presets.js";

const SETTINGS = { speed: "Speed", offload: "Offload", quantization: "Quantization" };
const LEAST_SAVING = 0.03;

export function panel() {
  const plan = verdict()?.plan;
  const notes = plan?.notes ?? [];
  return h(
    "aside.panel",
    { id: "panel", "aria-label": "Memory and speed" },
    state.pulse && card(state.pulse.usage),
    prediction(plan),
    Object.entries(SETTINGS).map(([name, label]) => choices(name, label, plan)),
    h(
      "div.folds",
      {},
      notes.length > 0 &&
        fold("notes", "Notes on this job", () => list(notes), { usually: true, note: String(notes.length) }),
      plan && fold("phases", "Step by step", () => phaseTable(plan)),
      fold("memory", "Budget and your presets", () => [budget(), presetTools()], {
        note: state.presetProblems.length ? "needs a change" : "",
      }),
    ),
  );
}

const list = (notes) =>
  h(
    "ul.notes",
    {},
    notes.map((note) => h("li", {}, note)),
  );
const figure = (gib) => gib.toFixed(1);

function card(usage) {
  const ram = `RAM ${figure(usage.ramUsedGib)} of ${figure(usage.ramGib)} GiB`;
  if (usage.card !== "known") {
    const [heading, text] =
      usage.card === "none" ? ["No GPU", "Jobs run on the CPU"] : ["VRAM unknown", "It shows once a job starts"];
    return h(
      "section",
      { id: "vram" },
      heading2(heading, ram),
      meter("RAM", usage.ramUsedGib / usage.ramGib),
      h("p.help", {}, text),
    );
  }
  const { name, totalGib, oursGib, othersGib, busyPercent, celsius } = usage;
  const shares = [`Shoehorn ${figure(oursGib)}`, othersGib == null ? "others unknown" : `others ${figure(othersGib)}`];
  const gauges = [ram, busyPercent != null && `${busyPercent}% busy`, celsius != null && `${celsius} °C`];
  const free = button("Free the card", () => act("free_card"), { look: "quiet", title: "Gives back all its memory" });
  return h(
    "section",
    { id: "vram" },
    heading2(name, `${figure(oursGib + othersGib)} of ${figure(totalGib)} GiB`),
    usageChart(usage.chart, totalGib),
    h("div.spread", {}, h("p.help", { title: gauges.filter(Boolean).join(" · ") }, shares.join(" · ")), free),
  );
}

const heading2 = (text, aside) => h("div.spread", {}, h("h2", {}, text), h("span.figure", {}, aside));

function prediction(plan) {
  if (!plan) return h("section", { id: "prediction" }, heading2("This job", "no prediction yet"), h("div.chart", {}));
  const peak = `peak ${figure(plan.gib)} of ${figure(plan.budgetGib)} GiB`;
  return h("section", { id: "prediction" }, heading2("This job", peak), phaseChart(plan));
}

function choices(name, label, plan) {
  const known = state.effects[state.view.tab];
  const effects = known?.[name] ?? {};
  const all = state.choices[name] ?? form()?.speeds ?? [];
  const chosen = all.some(({ value }) => value === state.settings[name]) ? state.settings[name] : form()?.speed;
  const row = ({ value, label, help }) => {
    const checked = chosen === value;
    const picked = value === "auto" && checked && plan && all.find((each) => each.value === plan[name]);
    return h(
      "label.choice",
      { key: value, title: effectTitle(help, effects[value]) },
      h("input", {
        type: "radio",
        name,
        checked,
        "aria-label": label,
        onchange: () => changeSettings({ [name]: value }),
      }),
      h("b", {}, label),
      h("small", {}, picked ? pickedText(name, picked) : help),
      effect(name, effects[value], effects),
    );
  };
  const isStale = known?.about !== verdict()?.about;
  return h("fieldset.choices", { class: isStale ? "stale" : "" }, h("legend", {}, label), all.map(row));
}

/** Auto may add no quantization to files that have some already. */
function pickedText(name, { value, label }) {
  return name === "quantization" && value === "none" ? "as the files are" : `chose ${label}`;
}

function effectTitle(help, found) {
  const download = found?.downloadBytes ? `; ${(found.downloadBytes / 1e9).toFixed(1)} GB to download` : "";
  return found ? `${help}; ${figure(found.gib)} GiB, ${found.time}${download}` : help;
}

/** A speed shows what it saves, unless its time is a range, and the others what they hold. */
function effect(name, found, all) {
  if (!found) return h("span.figure", {});
  if (!found.fits) return h("span.figure.problem", {}, "no fit");
  const saving = name === "speed" && all.exact && found.seconds ? 1 - found.seconds / all.exact.seconds : 0;
  const first =
    name !== "speed" ? `${figure(found.gib)} GiB` : saving > LEAST_SAVING && `−${Math.round(100 * saving)}%`;
  return h("span.figure", {}, first && h("em", {}, first), found.time);
}

function phaseTable({ phases, ramGib }) {
  const row = ({ label, gib, time }) =>
    h("tr", {}, h("td", {}, label), h("td", {}, `${figure(gib)} GiB`), h("td", {}, time));
  return [h("table", {}, phases.map(row)), h("p.help", {}, `It takes up to ${figure(ramGib)} GiB of RAM.`)];
}

function budget() {
  const oninput = ({ target }) => changeSettings({ budget: target.value });
  const box = h("input", {
    id: "field-budget",
    inputmode: "decimal",
    placeholder: "The preset's",
    value: state.settings.budget,
    oninput,
  });
  return labelled({ path: "budget", label: "VRAM budget", unit: "GiB" }, box);
}
