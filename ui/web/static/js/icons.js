// Line drawings on a grid of 20.

import { h } from "./dom.js";

const PATHS = {
  again: "M16 10a6 6 0 1 1-2-4.5M16 3v3.5h-3.5",
  alert: "M10 3l8 14H2zM10 8.5v3.5M10 14.5v.1",
  check: "M4 10.5l4 4 8-9",
  clock: "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM10 6v4l3 2",
  close: "M5 5l10 10M15 5L5 15",
  compare: "M3 4h14v12H3zM10 2v16",
  dice: "M5 3h10a2 2 0 0 1 2 2v10a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2V5a2 2 0 0 1 2-2zM6.7 6.7h.6v.6h-.6zM9.7 9.7h.6v.6h-.6zM12.7 12.7h.6v.6h-.6z",
  down: "M5 8l5 5 5-5",
  download: "M10 3v10M6 9l4 4 4-4M4 16h12",
  edit: "M4 16l1-4 8-8 3 3-8 8zM11.5 5.5l3 3",
  file: "M5 3h7l3 3v11H5zM12 3v3h3",
  film: "M3 4h14v12H3zM7 4v12M13 4v12M3 8h4M3 12h4M13 8h4M13 12h4",
  folder: "M3 5h5l2 2h7v9H3z",
  image: "M3 4h14v12H3zM3 14l4-4 4 4 2-2 4 4M13 7.5v.1",
  left: "M12 5l-5 5 5 5",
  lock: "M5 9h10v8H5zM7 9V6a3 3 0 0 1 6 0v3",
  more: "M4.5 10v.1M10 10v.1M15.5 10v.1",
  music: "M8 14V5l8-2v9M8 14a2 2 0 1 1-4 0 2 2 0 0 1 4 0zM16 12a2 2 0 1 1-4 0 2 2 0 0 1 4 0z",
  pause: "M7 4v12M13 4v12",
  play: "M6 4l10 6-10 6z",
  plus: "M10 4v12M4 10h12",
  right: "M8 5l5 5-5 5",
  sliders: "M3 6h14M3 14h14M7 4v4M13 12v4",
  star: "M10 2.5l2.3 4.9 5.2.7-3.8 3.6 1 5.3-4.7-2.6L5.3 17l1-5.3L2.5 8.1l5.2-.7z",
  stop: "M5 5h10v10H5z",
  trash: "M4 6h12M8 6V4h4v2M6 6l1 11h6l1-11",
  up: "M5 12l5-5 5 5",
  upload: "M10 13V3M6 7l4-4 4 4M4 16h12",
};

export const KIND_ICONS = { image: "image", video: "film", controls: "image", sound: "music", score: "music" };

export function icon(name) {
  return h(`svg.icon.is-${name}`, { viewBox: "0 0 20 20", "aria-hidden": true }, h("path", { d: PATHS[name] }));
}
