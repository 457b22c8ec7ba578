// The presets: a card's class, or one that the user has saved.

import { button, entry, segments } from "../controls.js";
import { h } from "../dom.js";
import { act, notify } from "../following.js";
import { allFields, changeDraft, changeSettings } from "../form/draft.js";
import { confirmed } from "../shell/dialog.js";
import { state, update } from "../store.js";

const ABOUT_WHAT = ["prompt", "style", "lyrics", "abc", "image", "last_image", "video", "cover", "shots", "seed"];

const chosen = () => state.presets.find(({ name }) => name === state.settings.preset);

export function presetChoice() {
  const choices = state.presets.map(({ name, label }) => ({ value: name, label }));
  return h("div.presets", {}, h("span.help", {}, "Card"), segments("Preset", choices, state.settings.preset, pickPreset));
}

/** A card's class fills only what is empty. A user's own also sets how each form's job is made. */
function pickPreset(name) {
  const preset = state.presets.find((each) => each.name === name);
  const inFront = allFields().filter(({ group }) => group === "source").map((field) => field.name);
  for (const [tab, draft] of Object.entries(preset.drafts)) {
    const what = Object.entries(state.drafts[tab].fields).filter(([key]) => [...ABOUT_WHAT, ...inFront].includes(key));
    const { takes, ...how } = draft;
    changeDraft({ ...how, fields: { ...Object.fromEntries(what), ...draft.fields } }, { tab });
  }
  changeSettings({ preset: name, ...preset.settings });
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
  pickPreset(state.presets.some((each) => each.name === card) ? card : state.presets.findLast(({ isOwn }) => !isOwn).name);
}
