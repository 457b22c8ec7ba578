// Plays a score's notes with plain tones, so that a melody can be heard before a song is made of it.

import { update } from "../store.js";

const LOUDNESS = 0.16;
const ATTACK_SECONDS = 0.015;
const LEAD_SECONDS = 0.1;
let context = null;

export const isMelodyPlaying = () => context !== null;

export function stopMelody() {
  context?.close();
  context = null;
  update();
}

/** Notes have a voice, a MIDI pitch, a start and a length in seconds. */
export function playMelody(notes) {
  stopMelody();
  const playing = new AudioContext();
  context = playing;
  const first = Math.min(...notes.map(({ start }) => start));
  const byEnd = notes.toSorted((one, other) => one.start + one.seconds - other.start - other.seconds);
  const tones = byEnd.map((note) => tone(playing, note, playing.currentTime + LEAD_SECONDS - first));
  tones.at(-1).onended = () => context === playing && stopMelody();
}

function tone(audio, { voice, pitch, start, seconds }, offset) {
  const begin = offset + start;
  const frequency = 440 * 2 ** ((pitch - 69) / 12);
  const oscillator = new OscillatorNode(audio, { type: voice === "Vocal" ? "triangle" : "sine", frequency });
  const envelope = new GainNode(audio, { gain: 0 });
  envelope.gain.setValueAtTime(0, begin);
  envelope.gain.linearRampToValueAtTime(LOUDNESS, begin + ATTACK_SECONDS);
  envelope.gain.setTargetAtTime(0, begin + 0.8 * seconds, 0.05 * seconds);
  oscillator.connect(envelope).connect(audio.destination);
  oscillator.start(begin);
  oscillator.stop(begin + seconds);
  return oscillator;
}
