// Every job that has ended: to search, to look at, to compare, and to download or delete several at once.

import { button, counted, link, select } from "../controls.js";
import { h } from "../dom.js";
import { icon } from "../icons.js";
import { setView } from "../remembering.js";
import { address, call, oneAtATime } from "../server.js";
import { actions, deleteJobs } from "../stage/actions.js";
import { restoreFile } from "../stage/reuse.js";
import { jobView } from "../stage/stage.js";
import { jobName, thumbnail } from "../stage/thumbnail.js";
import { FORM_TABS, TAB_LABELS, state, update } from "../store.js";
import { queueList } from "./queue.js";

const STATUSES = { "": "Any outcome", done: "Done", failed: "Failed", cancelled: "Cancelled" };
const own = {
  queue: [],
  found: null,
  page: 0,
  chosen: null,
  kept: null,
  viewed: [],
  differences: [],
  ticked: new Set(),
};

const wanted = () => state.view.wanted ?? {};

export const refreshHistory = oneAtATime(async () => {
  const numbers = [...new Set([own.kept, own.chosen])].filter(Boolean);
  const [queue, found, viewed] = await Promise.all([
    call("queue"),
    call("history", { wanted: wanted(), page: own.page }),
    call("jobs", { numbers }),
  ]);
  const differences = viewed.length > 1 ? await call("differences", { kept: numbers[0], chosen: numbers[1] }) : [];
  Object.assign(own, { queue, found, viewed, differences });
  update();
});

function change(changes) {
  Object.assign(own, changes);
  update();
  refreshHistory();
}

function narrow(changes) {
  setView({ wanted: { ...wanted(), ...changes } });
  change({ page: 0, ticked: new Set() });
}

export function historyTab() {
  const gallery = h(
    "section.past",
    { "aria-label": "History" },
    filters(),
    own.found && [toolbar(own.found), cards(own.found)],
  );
  return h(
    "div.history",
    { class: own.viewed.length ? "viewing" : "" },
    queueList(own.queue),
    gallery,
    own.viewed.length > 0 && viewer(),
  );
}

function filters() {
  const { search, is_favourite: isFavourite = false } = wanted();
  const tabs = { "": "All tabs", ...Object.fromEntries(FORM_TABS.map((tab) => [tab, TAB_LABELS[tab]])) };
  const menu = (name, label, labels) => {
    const choices = Object.entries(labels).map(([value, text]) => ({ value, label: text }));
    return select(choices, wanted()[name] ?? "", (value) => narrow({ [name]: value }), { "aria-label": label });
  };
  const box = { type: "search", "aria-label": "Search", placeholder: "Search prompts, lyrics, models and seeds" };
  return h(
    "div.filters",
    {},
    h("input", { ...box, value: search, oninput: ({ target }) => narrow({ search: target.value }) }),
    menu("tab", "Tab", tabs),
    menu("model", "Model", { "": "All models", ...own.found?.models }),
    menu("status", "Outcome", STATUSES),
    button("Favourites", () => narrow({ is_favourite: !isFavourite }), { icon: "star", "aria-pressed": isFavourite }),
  );
}

function toolbar({ jobs, count, page, pages }) {
  const numbers = [...own.ticked];
  const remove = async () => (await deleteJobs(numbers)) && change({ ticked: new Set() });
  const turn = (label, name, to) =>
    button(label, () => change({ page: to }), {
      icon: name,
      isBare: true,
      repeats: true,
      disabled: to < 0 || to >= pages,
    });
  const jump = ({ target }) => change({ page: Math.max(0, Math.trunc(target.valueAsNumber || 1) - 1) });
  const pageBox = h("input", {
    key: page,
    type: "number",
    min: 1,
    max: pages,
    placeholder: page + 1,
    "aria-label": "Page",
    onchange: jump,
  });
  const forTicked = [
    h("b", {}, `${numbers.length} chosen`),
    link("Download them", address(`archive?jobs=${numbers}`), { icon: "download", download: true }),
    button("Delete them", remove, { icon: "trash" }),
    button("Choose none", () => change({ ticked: new Set() }), { look: "quiet" }),
  ];
  const tickAll = () => change({ ticked: new Set([...numbers, ...jobs.map(({ id }) => id)]) });
  return h(
    "div.toolbar",
    {},
    h(
      "div.buttons",
      {},
      numbers.length ? forTicked : h("b", {}, counted(count, "job")),
      count > 0 && button("Choose this page", tickAll, { look: "quiet" }),
    ),
    pages > 1 &&
      h("div.buttons", {}, turn("Newer", "left", page - 1), pageBox, `of ${pages}`, turn("Older", "right", page + 1)),
  );
}

function cards({ jobs }) {
  const card = (job) => {
    const tick = ({ target }) => {
      own.ticked[target.checked ? "add" : "delete"](job.id);
      update();
    };
    const open = {
      "aria-label": jobName(job),
      "aria-current": job.id === own.chosen,
      onclick: () => change({ chosen: job.id }),
    };
    const under = job.error
      ? h("small.problem", {}, job.error)
      : h("small", {}, `${job.id} · ${job.label || job.model}`);
    return h(
      "div.tile",
      { key: job.id },
      h("button.card", open, thumbnail(job), h("span.title", {}, job.title || job.model), under),
      h("input", {
        type: "checkbox",
        "aria-label": `Choose job ${job.id}`,
        checked: own.ticked.has(job.id),
        onchange: tick,
      }),
    );
  };
  const isNarrowed = Object.values(wanted()).some(Boolean);
  const none = h("div.empty", {}, icon("image"), h("h2", {}, isNarrowed ? "Nothing matches" : "No job has ended yet"));
  return h(
    "div.scrolling",
    {},
    jobs.length ? h("div.gallery", { id: "gallery" }, jobs.map(card)) : none,
    bringAndTake(),
  );
}

function bringAndTake() {
  const onchange = ({ target }) => {
    restoreFile(target.files[0]);
    target.value = "";
  };
  const title = "Or drop a result anywhere on this tab";
  return h(
    "div.buttons.at-foot",
    {},
    h(
      "label.button.quiet",
      { title },
      h("input.unseen", { type: "file", onchange }),
      icon("upload"),
      "Take the settings from a result's file",
    ),
    ["csv", "jsonl"].map((kind) =>
      link(`Export as ${kind.toUpperCase()}`, address(`export/${kind}`), { look: "quiet", download: true }),
    ),
  );
}

function viewer() {
  const job = own.viewed.at(-1);
  const isComparing = own.viewed.length > 1;
  const isKept = own.viewed.some(({ id }) => id === own.kept);
  const keep = button(isKept ? "Stop comparing" : "Keep to compare", () => change({ kept: isKept ? null : job.id }), {
    icon: "compare",
  });
  const cell = (each) =>
    h("figure", { key: each.id }, jobView(each, { isOneOfSeveral: true }), h("figcaption", {}, `Job ${each.id}`));
  const shown = isComparing ? h("div.side-by-side", {}, own.viewed.map(cell)) : jobView(job);
  const close = button("Close the viewer", () => change({ chosen: null, kept: null }), {
    icon: "close",
    isBare: true,
    look: "corner",
  });
  const row = (cells) =>
    h(
      "tr",
      {},
      cells.map((text) => h("td", {}, text)),
    );
  return h(
    "section.viewer",
    { id: "viewer", "aria-label": "Viewer", mounted: (element) => element.scrollIntoView({ block: "nearest" }) },
    h("div.stage", {}, shown, close),
    actions(job, keep),
    isKept && !isComparing && h("p.help", {}, "Now choose another job to see beside it."),
    isComparing &&
      h("table.differences", {}, row(["", ...own.viewed.map(({ id }) => `Job ${id}`)]), own.differences.map(row)),
  );
}
