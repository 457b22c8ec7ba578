// The presets: a card's class, or one that the user has saved.

import { button, entry, segments } from "../controls.js";
import { h } from "../dom.js";
import { act, notify } from "../following.js";
import { changeDraft, changeSettings } from "../form/draft.js";
import { confirmed } from "../shell/dialog.js";
import { state, update } from "../store.js";

const named = (name) => state.presets.find((each) => each.name === name);
const chosen = () => named(state.settings.preset);

export function presetChoice() {
  const choices = state.presets.map(({ name, label }) => ({ value: name, label }));
  return h(
    "div.presets",
    {},
    h("span.help", {}, "Card"),
    segments("Preset", choices, state.settings.preset, pickPreset),
  );
}

function pickPreset(name) {
  fillForms(name);
  changeSettings({ preset: name, ...named(name).settings });
}

/** A card's class only gives values to what is empty. A user's own preset sets how each form's job is made. */
export function fillForms(name) {
  for (const [tab, { takes, ...how }] of Object.entries(named(name).drafts)) {
    const what = Object.entries(state.drafts[tab].fields).filter(([key]) => state.notInPresets.includes(key));
    changeDraft({ ...how, fields: { ...Object.fromEntries(what), ...how.fields } }, { tab });
  }
}

/** A class of card follows the card. */
export function pickGpu(gpu) {
  const { preset } = state.gpus.find(({ value }) => value === gpu);
  changeSettings(chosen()?.isCard ? { gpu, preset } : { gpu });
}

export function presetTools() {
  return [
    entry("Name of the preset", "Save preset", save, { placeholder: "A name" }),
    h("p.help", {}, "It keeps these settings, and how each tab's job is made. Prompts and sources are not in it."),
    state.presetProblems.map((problem) => h("p.problem", {}, problem)),
    h(
      "div.buttons",
      {},
      button("Reset these settings", () => changeSettings(state.usualSettings), { look: "quiet" }),
      chosen()?.isOwn && button("Delete preset", remove, { look: "quiet" }),
    ),
  ];
}

async function save(name) {
  const answer = await act("save_preset", { name, drafts: Object.values(state.drafts), settings: state.settings });
  if (!answer) return false;
  update(answer);
  changeSettings({ preset: answer.saved });
  notify(`Saved as ${chosen().label}.`);
  return true;
}

async function remove() {
  const { name, label } = chosen();
  if (!(await confirmed(`Delete the preset ${label}?`, "The forms stay as they are.", "Delete"))) return;
  update(await act("delete_preset", { name }));
  const card = state.gpus.find(({ value }) => value === state.settings.gpu)?.preset ?? state.usualSettings.preset;
  pickPreset(named(card) ? card : state.presets.findLast(({ isOwn }) => !isOwn).name);
}
