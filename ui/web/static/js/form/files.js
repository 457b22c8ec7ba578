// A field that names a file: dropped, pasted, picked, taken from a result, or typed as a path. It holds one value.

import { button, entry, fileName } from "../controls.js";
import { h } from "../dom.js";
import { act, notify } from "../following.js";
import { icon } from "../icons.js";
import { address, upload } from "../server.js";
import { closeDialog, openDialog } from "../shell/dialog.js";
import { restoreFile } from "../stage/reuse.js";
import { thumbnail } from "../stage/thumbnail.js";
import { hasForm, state, update } from "../store.js";
import { fieldAt, form, setFields, typed } from "./draft.js";
import { idOf, labelled } from "./fields.js";

const KINDS = {
  picture: { icon: "image", results: "image", accept: "image/*,.heic,.avif" },
  clip: { icon: "film", results: "video" },
  sound: { icon: "music", results: "sound" },
  file: { icon: "file" },
  folder: { icon: "folder" },
};

const SUFFIXES = {
  file: /\.(abc|midi?)$/i,
  picture: /\.(heic|avif|webp|jfif|tiff?)$/i,
  clip: /\.(mkv|mov|m2?ts|mxf|flv|y4m)$/i,
  sound: /\.(flac|opus|m4a)$/i,
};

export function fileField(field) {
  const path = typed(field.path);
  const kind = KINDS[field.widget];
  const ondrop = (event) => {
    event.preventDefault();
    event.stopPropagation();
    event.currentTarget.classList.remove("over");
    take(field.path, event.dataTransfer.files[0]);
  };
  const dragging = {
    ondrop,
    ondragover: (event) => event.currentTarget.classList.add("over"),
    ondragleave: (event) => event.currentTarget.classList.remove("over"),
  };
  const hint = state.uploads[field.path]?.isUnderWay ? "Uploading…" : path ? shownName(path) : emptyHint(field);
  const words = h("span.words", {}, h("b", {}, field.label), h("small", {}, hint));
  const corner = path
    ? button(`Remove ${field.label}`, () => put(field.path, ""), { icon: "close", isBare: true })
    : button(`Find ${field.label}`, () => findDialog(field, kind), { icon: "more", isBare: true });
  const chooser = field.widget === "folder" ? folderChooser(field, kind) : fileChooser(field, kind);
  const target = h("label", { title: path ?? field.help }, chooser, picture(path, kind), words);
  const tile = h("div.drop", { class: path ? "filled" : "", ...dragging }, target, corner);
  const isInFront = field.group === "source";
  return labelled(field, tile, {
    hasLabel: false,
    look: isInFront ? "source" : "wide",
    help: !isInFront && field.help,
  });
}

/** A result is named by its job's folder, and a job's own copy of a file by its hash. */
function shownName(path) {
  const [, job] = /[\\/]outputs[\\/](\d{6})(?:[\\/][^\\/]+)?$/.exec(path) ?? [];
  return job ? `Job ${Number(job)}` : fileName(path).replace(/^[0-9a-f]{32}\..*/, "As in that job");
}

function emptyHint({ widget, path }) {
  if (path === "video" && state.view.tab === "video") return "To continue";
  return widget === "folder" ? "Give its path" : "Drop or choose";
}

function fileChooser(field, { accept }) {
  const onchange = ({ target }) => {
    take(field.path, target.files[0]);
    target.value = ""; // Or the same file could not be chosen again.
  };
  return h("input.unseen", { id: idOf(field), type: "file", accept, "aria-label": field.label, onchange });
}

function folderChooser(field, kind) {
  return h("input.unseen", { type: "button", "aria-label": field.label, onclick: () => findDialog(field, kind) });
}

function picture(path, kind) {
  const hasPicture = path && ["image", "video"].includes(kind.results);
  const src = hasPicture && address(`input?path=${encodeURIComponent(path)}`);
  const image = src && h("img", { key: src, src, alt: "", onerror: ({ target }) => (target.hidden = true) });
  return h("span.picture", {}, icon(kind.icon), image);
}

function put(path, value, tab = state.view.tab) {
  update({ uploads: { ...state.uploads, [path]: null } });
  setFields({ [path]: value }, { tab });
}

async function take(path, file) {
  if (!file) return;
  const { tab } = state.view;
  update({ uploads: { ...state.uploads, [path]: { isUnderWay: true } } });
  try {
    put(path, await upload(file), tab);
  } catch (error) {
    update({ uploads: { ...state.uploads, [path]: { error: error.message } } });
  }
}

async function findDialog(field, kind) {
  const results = kind.results ? await act("results", { kind: kind.results }) : [];
  const use = (path) => {
    closeDialog();
    put(field.path, path.trim());
  };
  const result = (job) =>
    h("button.card", { key: job.id, onclick: () => use(job.path) }, thumbnail(job), h("span.title", {}, job.title));
  openDialog(field.label, () => [
    h(
      "p.help",
      {},
      "A path on the machine that runs Shoehorn. Use it for a folder, or for a file too large to upload.",
    ),
    entry("Path", "Use", use, { autofocus: true, placeholder: "Its path" }),
    results?.length > 0 && [h("h3", {}, "Or one of your results"), h("div.gallery", {}, results.map(result))],
  ]);
}

/** Windows gives no type for many formats, and calls MIDI a sound. */
function widgetFor({ name, type }) {
  const bySuffix = Object.keys(SUFFIXES).find((widget) => SUFFIXES[widget].test(name));
  return bySuffix ?? { image: "picture", video: "clip", audio: "sound" }[type.split("/")[0]];
}

/** A file that misses every field goes to the first one in front that takes its kind. */
function place(file) {
  if (state.view.tab === "history") return restoreFile(file);
  if (!hasForm() || !form()) return null;
  const kind = widgetFor(file);
  const inFront = form().fields.find(({ widget, group }) => group === "source" && widget === kind);
  const field = inFront ?? (kind === "sound" && fieldAt("finish.audio"));
  if (field) return take(field.path, file);
  const advice = kind === "picture" && state.view.tab === "video" ? " Choose a model that starts from a photo." : "";
  return notify(`${form().label} has no place for ${file.name}.${advice}`, { tone: "bad" });
}

export function onDrop(event) {
  const [file] = event.dataTransfer.files;
  if (!file) return;
  event.preventDefault();
  place(file);
}

export function onPaste(event) {
  const [file] = event.clipboardData.files;
  const isText =
    event.clipboardData.types.includes("text/plain") && state.root.activeElement?.matches("textarea, input");
  if (!file || isText) return;
  event.preventDefault();
  place(file);
}
