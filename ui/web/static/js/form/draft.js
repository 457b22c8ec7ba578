// Changes to the open tab's draft and to the shared settings. Each is remembered, and judged.

import { notify, openTab } from "../following.js";
import { remember } from "../remembering.js";
import { state, update } from "../store.js";
import { judge } from "./judging.js";

const EMPTY = { model: "", fields: {}, shape: "", size: "", seconds: "", is_still: false, takes: 1, others: {} };
const SHARED_GROUPS = ["prompt", "source", "finish", "controls"];
const SHARED_FIELDS = ["seed", "shots"];

export const draft = () => state.drafts[state.view.tab];
export const form = () => state.forms[state.view.tab];
export const verdict = () => state.verdicts[state.view.tab];
export const asked = () => ({ draft: draft(), settings: state.settings });

/** `path` is such as "loras.0.strength". */
export const valueAt = (values, path) => path.split(".").reduce((inner, name) => inner?.[name], values);
export const typed = (path) => valueAt(draft().fields, path);

function withValue(values, [name, ...rest], value) {
  const copy = Array.isArray(values) ? [...values] : { ...values };
  if (rest.length) copy[name] = withValue(copy[name], rest, value);
  else if (value === "") delete copy[name];
  else copy[name] = value;
  return copy;
}

export function changeDraft(changes, { tab = state.view.tab, isTyping = false } = {}) {
  update({ drafts: { ...state.drafts, [tab]: { ...state.drafts[tab], ...changes } }, answer: null });
  remember(tab);
  judge(isTyping);
}

/** By path. An empty text empties a field, and null leaves out one that the preset would fill. */
export function setFields(changes, options = {}) {
  const start = state.drafts[options.tab ?? state.view.tab].fields;
  const fields = Object.entries(changes).reduce((all, [path, value]) => withValue(all, path.split("."), value), start);
  changeDraft({ fields }, options);
}

export function changeSettings(changes) {
  update({ settings: { ...state.settings, ...changes }, answer: null });
  remember("memory");
  judge();
}

/** What to make, and the LoRAs that fit, go along to the other model. How to make it stays with each. */
export function changeModel(model) {
  const { fields, others } = draft();
  const own = new Set(
    form()
      .fields.filter((field) => !isShared(field))
      .map(({ name }) => name),
  );
  const only = (isOwn) => Object.fromEntries(Object.entries(fields).filter(([name]) => own.has(name) === isOwn));
  const left = { ...others, [form().model]: only(true) };
  const fitting = fields.loras?.filter(({ path }) => fitsModel(path, model));
  const carried = fitting?.length ? { loras: fitting } : {};
  changeDraft({ model, fields: { ...only(false), ...carried, ...left[model] }, others: left });
}

function fitsModel(loraPath, model) {
  return state.catalogue?.loras.some(
    ({ items, models }) => models.includes(model) && items.some(({ path }) => path === loraPath),
  );
}

const isShared = ({ name, group }) => SHARED_GROUPS.includes(group) || SHARED_FIELDS.includes(name);

/** Puts a whole new draft in its tab, and opens that. What was there can be brought back. */
export function replaceDraft(next, settings, said) {
  const { previous, ...before } = state.drafts[next.tab];
  const settingsBefore = Object.fromEntries(Object.keys(settings).map((name) => [name, state.settings[name]]));
  const kept = { others: before.others, previous: { draft: before, settings: settingsBefore } };
  state.drafts = { ...state.drafts, [next.tab]: { ...EMPTY, ...kept, ...next } };
  remember(next.tab);
  changeSettings(settings);
  if (state.view.tab !== next.tab) openTab(next.tab);
  notify(said, { action: { label: "Undo", run: () => bringBack(next.tab) } });
}

export function bringBack(tab) {
  const { draft, settings } = state.drafts[tab].previous;
  replaceDraft(draft, settings, "The form is as it was.");
}

export const resetDraft = () => replaceDraft({ tab: state.view.tab, others: {} }, {}, "The form is empty again.");

/** Every field of the form, at any depth. */
export function allFields(fields = form()?.fields ?? []) {
  return fields.flatMap((field) => [field, ...allFields([...(field.children ?? []), ...(field.items ?? []).flat()])]);
}

export const fieldAt = (path) => allFields().find((field) => field.path === path);
export const randomSeed = () => String(crypto.getRandomValues(new Uint32Array(1))[0]);
