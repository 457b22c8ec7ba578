// New jobs and filled forms that come of an earlier result.

import { act, notify, openTab } from "../following.js";
import { replaceDraft, setFields } from "../form/draft.js";
import { reveal } from "../form/form.js";
import { judge } from "../form/judging.js";
import { queuedText } from "../form/launch.js";
import { upload } from "../server.js";
import { hasForm, state } from "../store.js";
import { followNewJobs } from "./choosing.js";

async function fill(name, values, said) {
  const answer = await act(name, { ...values, settings: state.settings });
  if (answer?.draft) {
    replaceDraft(answer.draft, answer.settings, said);
    state.root.querySelector(".fields")?.scrollTo({ top: 0 }); // The prompt is what one changes next.
  }
  return answer;
}

export const useSettings = (job) => fill("settings_of", { job: job.id }, `The form has job ${job.id}'s settings.`);

export function redoFrom(job, seconds) {
  return fill("redo_from", { job: job.id, seconds }, "Change the later lyrics if you like, and press “Redo the rest”.");
}

export async function restoreFile(file) {
  const path = await upload(file).catch((error) => notify(error.message, { tone: "bad" }));
  if (path) await fill("settings_in", { path }, `The form has the settings of ${file.name}.`);
}

export async function followUp(job, { index, label }) {
  const answer = await fill(
    "follow_up",
    { job: job.id, index, drafts: state.drafts },
    `${label}: the form is filled in.`,
  );
  if (!answer?.fields) return;
  setFields(answer.fields, { tab: answer.tab });
  openTab(answer.tab);
  notify(`${label}: it is in the form.`);
  await judge();
  reveal(Object.keys(answer.fields)[0]);
}

export async function runAgain(job, withNewSeed) {
  const queued = await act("run_again", { job: job.id, settings: state.settings, with_new_seed: withNewSeed });
  if (!queued) return;
  notify(queuedText(queued));
  if (hasForm()) followNewJobs(job.tab);
}
