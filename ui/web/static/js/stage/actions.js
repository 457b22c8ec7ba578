// Under the stage: what a job was, and what can be done with it.

import { button, counted, link } from "../controls.js";
import { h } from "../dom.js";
import { act } from "../following.js";
import { address } from "../server.js";
import { confirmed, openDialog } from "../shell/dialog.js";
import { followUp, runAgain, useSettings } from "./reuse.js";
import { editScoreOf } from "./score-editor.js";

const SONG_FORMATS = ["FLAC", "WAV", "MP3"];

/** `more` are further buttons. */
export function actions(job, more = null) {
  const isWhole = job.status === "done" && !job.isMissing;
  const facts = [job.model, job.label, ...job.facts].filter(Boolean).join(" · ");
  const marks = job.finished > 0 && [
    button("Favourite", () => act("favour", { job: job.id, is_favourite: !job.isFavourite }), {
      icon: "star",
      isBare: true,
      "aria-pressed": job.isFavourite,
    }),
    button("Delete", () => deleteJobs([job.id]), { icon: "trash", isBare: true }),
  ];
  const details = job.notes.length ? counted(job.notes.length, "note") : "Files and details";
  return h(
    "section.actions",
    { id: "actions", "aria-label": `Job ${job.id}` },
    h(
      "div.spread",
      {},
      h(
        "div.words",
        {},
        h("b", { title: job.title }, job.title || `Job ${job.id}`),
        h("small", { title: facts }, facts),
      ),
      h("div.buttons", {}, isWhole && button(details, () => detailsDialog(job), { look: "quiet" }), marks),
    ),
    h(
      "div.buttons",
      {},
      isWhole && downloads(job),
      job.finished > 0 && !isWhole && button("Run again", () => runAgain(job, false), { icon: "again" }),
      job.finished > 0 && job.seed != null && button("Another take", () => runAgain(job, true), { icon: "dice" }),
      button("Use these settings", () => useSettings(job), { icon: "sliders" }),
      job.score && button("Edit its score", () => editScoreOf(job), { icon: "edit" }),
      job.followUps.map((each) => button(each.label, () => followUp(job, each), { look: "onward" })),
      more,
    ),
  );
}

function downloads({ kind, outputs: [{ download, format }] }) {
  const others = kind === "sound" ? SONG_FORMATS.filter((other) => other !== format) : [];
  const as = (other) =>
    link(other, address(`${download}?as=${other.toLowerCase()}`), {
      download: true,
      "aria-label": `Download as ${other}`,
    });
  return h(
    "span.joined",
    {},
    link("Download", address(download), { icon: "download", download: true, title: format }),
    others.map(as),
  );
}

function detailsDialog(job) {
  const file = ({ label, format, download }) =>
    link(`${label} (${format})`, address(download), { icon: "download", download: true });
  openDialog(`Job ${job.id}`, () => [
    h("p.prose", {}, job.title),
    h("p.help", {}, [job.model, ...job.facts].join(" · ")),
    job.notes.length > 0 &&
      h(
        "ul.notes",
        {},
        job.notes.map((note) => h("li", {}, note)),
      ),
    h("div.buttons", {}, job.outputs.map(file)),
    job.folder && h("p.help", {}, `Its files are in ${job.folder}`),
  ]);
}

/** Resolves to whether they were deleted. */
export async function deleteJobs(numbers) {
  const what = numbers.length > 1 ? `${numbers.length} jobs` : `job ${numbers[0]}`;
  const text = "The results, and the uploads that nothing else uses, are deleted from the disk.";
  return (await confirmed(`Delete ${what}?`, text, "Delete")) && Boolean(await act("delete", { numbers }));
}
