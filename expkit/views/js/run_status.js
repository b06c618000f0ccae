// A run's state, progress, labels, notes and failure.

import { h, prose, quiet, refill, setText } from "./dom.js";

/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} Status See pages/status.py.
 * @property {string} state
 * @property {string} progress
 * @property {number} step
 * @property {number | null} fraction
 * @property {string} parent
 * @property {string | null} approximate
 * @property {string[]} tags
 * @property {string} note
 * @property {string[]} notes
 * @property {{summary: string, traceback: string, frames: string} | null} failure
 * @property {string | null} stall
 * @property {boolean} isScript
 * @property {string[]} allowed
 */

/** @param {string} state @param {string} [text] */
export function stateBadge(state, text = state) {
  const badge = h("span", "ek-state", text);
  badge.dataset.state = state;
  return badge;
}

/** @param {number} fraction */
export function progressBar(fraction) {
  const bar = h("span", "ek-progress", h("span"));
  bar.style.setProperty("--share", String(fraction));
  return bar;
}

/** The name and what is said beside it. */
export class Headline {
  badge = h("span");
  progress = h("span", "ek-figures");
  bar = progressBar(0);
  labels = h("span", "ek-labels ek-quiet");

  /** @param {string} name */
  constructor(name) {
    this.element = h(
      "div",
      "ek-row ek-headline",
      h("span", "ek-title", name),
      this.badge,
      this.bar,
      this.progress,
      this.labels,
    );
  }

  /** @param {Status} status */
  update({ state, stall, progress, fraction, parent, approximate, tags, note }) {
    const shown = stall ? "stalled" : state;
    refill(this.badge, shown, () => [stateBadge(shown)]);
    setText(this.progress, progress);
    this.bar.hidden = typeof fraction !== "number";
    this.bar.style.setProperty("--share", String(fraction ?? 0));
    refill(this.labels, [parent, approximate, tags, note], () => [
      parent && h("span", "", parent),
      approximate && h("span", { className: "ek-badge", title: approximate }, "approximate"),
      ...tags.map((tag) => h("span", "ek-badge", tag)),
      note && h("span", "", note),
    ]);
  }
}

const STALL_ADVICE =
  "The run has taken no step for a while. If it hangs, Stop kills it after `run.stop_timeout`, " +
  "and you can resume it from the last checkpoint.";

/** @param {string} summary @param {string} text */
function folded(summary, text) {
  return h("details", "", h("summary", "", summary), h("pre", "", text));
}

/**
 * Fill an element with the notes, and the cause of a failure or the stacks of a stall.
 * @param {HTMLElement} element
 * @param {Status} status
 * @param {Child} [whyButton]
 */
export function showTrouble(element, { state, notes, failure, stall, isScript }, whyButton) {
  const isLost = state === "lost";
  refill(element, [isLost, notes, failure, stall, isScript], () => [
    failure && h("div", "ek-error", failure.summary, whyButton),
    failure?.frames && h("pre", "", failure.frames),
    failure?.traceback && folded("The whole traceback", failure.traceback),
    isLost && h("div", "ek-error", "Its processes vanished. Resume goes on from the last checkpoint."),
    stall && h("div", "ek-warning", prose(STALL_ADVICE)),
    stall && h("pre", "", stall),
    ...notes.map((note) => h("div", "ek-warning", prose(note))),
    isScript && quiet("A script runs as it is: expkit can watch and stop it, but not steer or resume it."),
  ]);
}
