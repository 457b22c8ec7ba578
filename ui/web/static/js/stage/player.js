// Plays a finished job, or one of its other files.

import { segments } from "../controls.js";
import { h } from "../dom.js";
import { address } from "../server.js";
import { state, update } from "../store.js";
import { actionPlot } from "./action-plot.js";
import { notation } from "./notation.js";
import { songPlayer } from "./song.js";

let wantsSound = false;

export function player(job, isMuted) {
  if (job.kind === "sound") return songPlayer(job);
  if (job.kind === "score") return h("div.paper", { key: job.id }, notation(job.score ?? ""));
  const views = job.outputs.filter(({ kind }) => kind === "video" || kind === "image");
  if (job.kind === "controls") return tiles(views.map(({ label, play }) => ({ label, address: address(play) })));
  const shown = views.find(({ label }) => label === state.outputLabel) ?? views[0];
  const choices = views.map(({ label }) => ({ value: label, label }));
  const choose = (outputLabel) => update({ outputLabel });
  return h(
    "div.player",
    { key: job.id },
    shown && h("div.frame", {}, shown.kind === "video" ? video(job, shown, isMuted) : picture(job, shown)),
    job.actions && actionPlot(job.actions),
    views.length > 1 && !isMuted && segments("Show", choices, shown.label, choose, { look: "corner" }),
  );
}

const picture = (job, { play }) => h("img", { src: address(play), alt: job.title });

/** It starts silent, until the user has turned the sound on once. With sound, it stops when it is scrolled away. */
function video(job, { play }, isMuted) {
  const mounted = (element) => {
    new IntersectionObserver(([{ isIntersecting }]) => !isIntersecting && !element.muted && element.pause()).observe(
      element,
    );
    element.muted = isMuted || !wantsSound;
    if (document.visibilityState === "visible") element.play().catch(() => {});
  };
  const onvolumechange = ({ target }) => {
    if (!isMuted) wantsSound = !target.muted;
  };
  const ontimeupdate = job.actions && (({ target }) => update({ playedShare: target.currentTime / target.duration }));
  const props = {
    key: play,
    src: address(play),
    "aria-label": job.title,
    controls: true,
    loop: true,
    playsinline: true,
  };
  return h("video", { ...props, mounted, onvolumechange, ontimeupdate });
}

export function tiles(pictures) {
  const tile = ({ label, address: src }) => h("figure", {}, h("img", { src, alt: "" }), h("figcaption", {}, label));
  return h("div.tiles", {}, pictures.map(tile));
}
