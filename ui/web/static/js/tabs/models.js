// The Models tab: each model's editions, the user's own folders, the guardrail, and the token for gated models.

import { button, entry, fold, meter } from "../controls.js";
import { h } from "../dom.js";
import { act, notify } from "../following.js";
import { confirmed } from "../shell/dialog.js";
import { state } from "../store.js";
import { refreshModels } from "./catalogue.js";

const ON_THE_HOST = "A shared page cannot do this. Do it on the machine that runs Shoehorn.";

const outside = (href, text) => h("a", { href, target: "_blank", rel: "noreferrer" }, text);

/** Makes a call that answers in a sentence. Resolves to whether it worked. */
async function change(name, values) {
  const said = await act(name, values);
  if (typeof said === "string") notify(said);
  await refreshModels();
  return Boolean(said);
}

export function modelsTab() {
  const { catalogue } = state;
  if (!catalogue) return null;
  return h(
    "div.models",
    {},
    h(
      "section",
      { id: "catalogue" },
      h("div.spread", {}, h("h2", {}, "Models"), h("p.help", {}, catalogue.disk)),
      catalogue.problem && h("p.problem", {}, catalogue.problem),
      h("div.model-cards", {}, catalogue.models.map(modelCard)),
    ),
    h("aside", {}, folders(catalogue), guardrail(catalogue.guardrail), token(catalogue)),
  );
}

function modelCard({ model, label, purpose, licence, editions, page, isOnDisk, summary, error }) {
  return h(
    "article.box",
    { key: model, "aria-label": label },
    h("div.spread", {}, h("h3", {}, label), h("span.badge", { class: isOnDisk ? "good" : "" }, summary)),
    purpose && h("p", {}, purpose),
    editions.map((each) => edition(model, label, each)),
    progress(model) ?? (error && h("p.problem", {}, error)),
    h("p.help.at-foot", {}, `Licence: ${licence}`, page && [" · ", outside(page, "Its page")]),
  );
}

function edition(model, modelLabel, { name, label, facts, action, canRemove }) {
  const remove = async () => {
    const text = "Files that another model or edition needs stay, and so do those in your own folders.";
    if (await confirmed(`Remove ${modelLabel}, ${label}?`, text, "Remove"))
      change("remove_model", { model, edition: name });
  };
  const buttons = [
    action && button(action, () => change("download_model", { model, edition: name }), { icon: "download" }),
    canRemove && button("Remove", remove, { icon: "trash", isBare: true }),
  ];
  const words = h("div.words", {}, h("b", {}, label), h("small", {}, facts));
  const props = { key: name, role: "group", "aria-label": label };
  return h("div.edition.spread", props, words, !progress(model) && h("div.buttons", {}, buttons));
}

function progress(name) {
  const live = state.pulse?.downloads.find((each) => each.name === name);
  const cancel = button("Cancel", () => change("cancel_download", { name }));
  return (
    live &&
    h("div.download", {}, meter("Download", live.fraction), h("div.spread", {}, h("p.help", {}, live.text), cancel))
  );
}

function folders({ folders: added, unusable }) {
  const folder = ({ path, facts }) =>
    h(
      "div.spread",
      { key: path },
      h("div.words", {}, h("b", { title: path }, path), h("small", {}, facts)),
      !state.isRemote && button("Stop using", () => change("forget_folder", { folder: path })),
    );
  const reason = ({ name, reason }) => h("li", {}, h("b", {}, name), h("br", {}), reason);
  const add = entry("Folder of weights", "Add", (path) => change("add_folder", { folder: path }), {
    placeholder: "Such as ComfyUI's folder",
  });
  return h(
    "section.box",
    { id: "folders" },
    h(
      "div.spread",
      {},
      h("h2", {}, "Your folders"),
      added.length > 0 && button("Rescan", () => change("rescan"), { icon: "again" }),
    ),
    h("p.help", {}, "Their weights are used where they lie, in place of downloads. Nothing in them is changed."),
    added.map(folder),
    state.isRemote ? h("p.help", {}, ON_THE_HOST) : add,
    unusable.length > 0 &&
      fold("unusable", "Files that cannot be used", () => h("ul.reasons", {}, unusable.map(reason)), {
        note: String(unusable.length),
      }),
  );
}

function guardrail({ isReady, summary, terms, error }) {
  const install = button("Install the guardrail", () => change("install_guardrail"), { icon: "download" });
  return h(
    "section.box",
    { id: "guardrail" },
    h("div.spread", {}, h("h2", {}, "NVIDIA's guardrail"), h("span.badge", { class: isReady ? "good" : "" }, summary)),
    h(
      "p.help",
      {},
      "Cosmos models check prompts and frames with it. It is gated: ",
      outside(terms, "accept its terms"),
      " first.",
    ),
    progress("guardrail") ??
      (!isReady && (state.isRemote ? h("p.help", {}, ON_THE_HOST) : h("div.buttons", {}, install))),
    error && h("p.problem", {}, error),
  );
}

function token({ hasToken, tokensAddress }) {
  const box = { type: "password", placeholder: "hf_…" };
  return h(
    "section.box",
    { id: "token" },
    h(
      "div.spread",
      {},
      h("h2", {}, "Gated models"),
      h("span.badge", { class: hasToken ? "good" : "" }, hasToken ? "Has a token" : "No token"),
    ),
    h(
      "ol.notes",
      {},
      h("li", {}, "Open the link on the model's card, sign in, and accept its terms."),
      h("li", {}, outside(tokensAddress, "Make a token"), " that can read, and give it here."),
    ),
    state.isRemote
      ? h("p.help", {}, ON_THE_HOST)
      : entry("Hugging Face token", "Save token", (text) => change("save_token", { token: text }), box),
  );
}
