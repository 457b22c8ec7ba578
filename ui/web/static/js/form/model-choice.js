// The tab's models as a short list: what each is for, and whether it is on disk.

import { h } from "../dom.js";
import { icon } from "../icons.js";
import { state, update } from "../store.js";
import { changeModel, form } from "./draft.js";

export function modelChoice() {
  const offers = state.offers[state.view.tab];
  const chosen = offers.find(({ model }) => model === form().model);
  if (offers.length === 1) return h("div.model-choice", {}, h("div.model.chosen", {}, described(chosen)));
  const isOpen = Boolean(state.isChoosingModel);
  const close = (within) => {
    update({ isChoosingModel: false });
    within.closest(".model-choice").firstChild.focus();
  };
  const row = (offer) => {
    const onclick = ({ currentTarget }) => {
      close(currentTarget);
      changeModel(offer.model);
    };
    return h("button.model", { key: offer.model, "aria-current": offer === chosen, onclick }, described(offer));
  };
  const toggle = { "aria-label": `Model: ${chosen.label}`, "aria-expanded": isOpen };
  const leaving = {
    onkeydown: ({ key, currentTarget }) => key === "Escape" && close(currentTarget),
    onmousedown: (event) => isOpen && event.preventDefault(), // Safari would move the focus away, and so close it.
    mounted: (element) =>
      element.addEventListener("focusout", ({ relatedTarget }) => {
        if (!element.contains(relatedTarget)) update({ isChoosingModel: false });
      }),
  };
  return h(
    "div.model-choice",
    leaving,
    h(
      "button.model.chosen",
      { ...toggle, onclick: () => update({ isChoosingModel: !isOpen }) },
      described(chosen),
      icon("down"),
    ),
    isOpen && h("div.model-list", { role: "group", "aria-label": "Models" }, offers.map(row)),
  );
}

function described({ model, label, purpose }) {
  const known = state.catalogue?.models.find((each) => each.model === model);
  const badge = known && !state.demoNotice && h("span.badge", { class: known.isOnDisk ? "good" : "" }, known.summary);
  return h("span.words", {}, h("span.spread", {}, h("b", {}, label), badge), purpose && h("small", {}, purpose));
}
