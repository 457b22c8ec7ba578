// A song with its waveform. The moment that is picked on it is where "Redo from" starts.

import { button, clock } from "../controls.js";
import { h } from "../dom.js";
import { address, call, unlessRefusal } from "../server.js";
import { setView } from "../remembering.js";
import { state, update } from "../store.js";
import { redoFrom } from "./reuse.js";

const HEIGHT = 100;
const songs = new Map();

function songOf(job) {
  const { play } = job.outputs[0];
  if (!songs.has(play)) {
    const song = { peaks: [], seconds: 0, at: 0, isPlaying: false };
    songs.set(play, song);
    call("waveform", { job: job.id }).then((waveform) => change(song, waveform), unlessRefusal);
  }
  return songs.get(play);
}

function change(song, changes) {
  Object.assign(song, changes);
  update();
}

/** Whatever ends or starts meanwhile, the song that is being heard stays on the stage. */
function keepOnStage(job) {
  if (state.view.tab === job.tab) setView({ picked: { ...state.view.picked, [job.tab]: job.id } });
}

export function songPlayer(job) {
  const song = songOf(job);
  const audioBeside = (element) => element.closest(".song").querySelector("audio");
  const toggle = ({ currentTarget }) => {
    const audio = audioBeside(currentTarget);
    state.root.querySelectorAll("audio").forEach((other) => other !== audio && other.pause());
    keepOnStage(job);
    return audio.paused ? audio.play().catch(() => {}) : audio.pause();
  };
  const seek = ({ target }) => {
    keepOnStage(job);
    audioBeside(target).currentTime = target.valueAsNumber;
    change(song, { at: target.valueAsNumber });
  };
  const audio = h("audio", {
    src: address(job.outputs[0].play),
    preload: "metadata",
    mounted: () => change(song, { at: 0, isPlaying: false }),
    onplay: () => change(song, { isPlaying: true }),
    onpause: () => change(song, { isPlaying: false }),
    ontimeupdate: ({ target }) => change(song, { at: target.currentTime }),
  });
  const moment = { type: "range", min: 0, max: song.seconds, step: 0.1, value: song.at, oninput: seek };
  const canRedo = job.canContinue && song.at > 0 && song.at < song.seconds;
  return h(
    "div.song",
    { key: job.id },
    audio,
    job.lyrics && h("pre.lyrics", { tabindex: 0, "aria-label": "Its lyrics" }, job.lyrics),
    h(
      "div.waveform",
      {},
      bars(song),
      h("input", { ...moment, "aria-label": "Moment", "aria-valuetext": clock(song.at) }),
    ),
    h(
      "div.buttons",
      {},
      button(song.isPlaying ? "Pause" : "Play", toggle, {
        icon: song.isPlaying ? "pause" : "play",
        isBare: true,
        look: "primary round",
      }),
      h("span.time", {}, `${clock(song.at)} / ${clock(Math.round(song.seconds))}`),
      canRedo && button(`Redo from ${clock(song.at)}`, () => redoFrom(job, song.at), { icon: "again" }),
    ),
  );
}

function bars({ peaks, at, seconds }) {
  const played = seconds ? Math.round((peaks.length * at) / seconds) : 0;
  const bar = (peak, index) => `M${index + 0.5},${(HEIGHT * (1 - peak)) / 2}v${Math.max(1, HEIGHT * peak)}`;
  const all = peaks.map(bar);
  return h(
    "svg",
    { viewBox: `0 0 ${peaks.length || 1} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
    h("path.played", { d: all.slice(0, played).join("") }),
    h("path", { d: all.slice(played).join("") }),
  );
}
