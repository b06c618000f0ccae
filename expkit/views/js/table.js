// The table of runs. Only the rows in sight exist as elements, so thousands scroll and sort at once.

import { button, fill, h, quiet, refill, toggle } from "./dom.js";
import { formatCount } from "./format.js";
import { Messages } from "./messages.js";
import { recall, remember } from "./preferences.js";
import { numbersOf, repeatsText, settingOf } from "./repeats.js";
import { sortRows } from "./rows.js";
import { progressBar, stateBadge } from "./run_status.js";

/** @import { Context } from "./app.js" */

/** @import { Column, Listing, Row } from "./rows.js" */
/**
 * @typedef {{dir: string, name: string, trials: Row[], all: Row[]}} Group A sweep, with the trials that are listed and
 *   all of them.
 */

/**
 * The trials of a sweep that differ only in their seed. Its `dir` is no folder, but its key from `settingOf`.
 * @typedef {{dir: string, repeats: Row[]}} Setting
 */

const ROW_HEIGHT = 28; // as in table.css
const LIVE_STATES = ["queued", "starting", "running", "paused"];

/** @param {string[]} states @returns {[string, number][]} */
export function countStates(states) {
  return [...Map.groupBy(states, (state) => state)].map(([state, all]) => [state, all.length]);
}

/**
 * Fill an element with a sweep's progress, Stop and Resume.
 * @param {HTMLElement} element
 * @param {string} folder
 * @param {Row[]} trials
 * @param {Messages} messages
 */
export function showSweepControls(element, folder, trials, messages) {
  const states = trials.map((row) => (row.isPruned ? "pruned" : row.status));
  const done = trials.map(({ step, total }, index) => {
    if (["finished", "failed", "pruned"].includes(states[index])) return 1;
    return total ? (step ?? 0) / total : 0;
  });
  const has = (/** @type {string[]} */ wanted) => states.some((state) => wanted.includes(state));
  const awaitsPromotion = has(["pruned"]) && !has(["finished", ...LIVE_STATES]);
  const { canAct } = messages.context;
  const counts = countStates(states).map(([state, count]) => `${count} ${state}`);
  refill(element, [folder, counts], () => [
    canAct &&
      has(LIVE_STATES) &&
      button("Stop", () => messages.run("stopSweep", { folder }, { doing: "Stopping the sweep…" })),
    canAct &&
      (has(["stopped", "lost"]) || awaitsPromotion) &&
      button("Resume", () => messages.run("resumeSweep", { folder })),
    progressBar(0),
    h("span", "ek-quiet", counts.join(", ")),
  ]);
  const fraction = done.reduce((sum, share) => sum + share, 0) / trials.length;
  /** @type {HTMLElement} */ (element.querySelector(".ek-progress")).style.setProperty("--share", String(fraction));
}

export class Table {
  /** @type {Listing} */
  listing = { rows: [], columns: [] };
  /** @type {Row[]} Those that the filter has let through. */
  rows = [];
  /** @type {(Row | Group | Setting)[]} What is listed, in order. */
  lines = [];
  /** @type {Column[]} */
  columns = [];
  /** @type {Record<string, boolean>} By a column's id, whether the user wants it. */
  chosen = recall("columns", {});
  /** @type {Set<string>} The folders of the runs that are ticked. */
  ticked = new Set();
  /** @type {Set<string>} The folders of the sweeps whose trials are not listed. */
  folded = new Set();
  /** @type {Set<string>} The settings whose repeats are not listed. */
  foldedSettings = new Set();
  /** @type {Setting[]} */
  settings = [];
  /** @type {Set<Row>} The runs that stand under a setting's line. */
  repeats = new Set();
  /** @type {Map<string, HTMLElement>} The lines in sight, by folder. */
  drawn = new Map();
  head = h("div", { className: "ek-line ek-head", role: "row" });
  body = h("div", { className: "ek-lines", role: "rowgroup" });
  empty = h("div");
  element = h("div", { className: "ek-scroller ek-table", role: "table" }, this.head, this.body, this.empty);

  /**
   * @param {Context} context
   * @param {object} options
   * @param {boolean} [options.canTick]
   * @param {boolean} [options.groupsSweeps] Whether trials stand under a line for their sweep.
   * @param {boolean} [options.isOneSweep]
   * @param {boolean} [options.newestFirst]
   * @param {() => void} [options.onTick]
   */
  constructor(
    context,
    { canTick = true, groupsSweeps = false, isOneSweep = false, newestFirst = false, onTick = () => {} },
  ) {
    this.isOneSweep = isOneSweep;
    this.context = context;
    this.canTick = canTick;
    this.groupsSweeps = groupsSweeps;
    this.groupButton = toggle("Group sweeps", groupsSweeps, (on) => {
      this.groupsSweeps = on;
      this.arrange();
    });
    this.onTick = onTick;
    this.order = newestFirst ? { id: "started", highestFirst: true } : null;
    this.messages = new Messages(context);
    this.element.onscroll = () => this.drawLines();
    context.onResize(this.element, () => this.drawLines());
  }

  /** @param {Listing} listing @param {Row[]} [rows] */
  setRows(listing, rows = listing.rows) {
    this.listing = listing;
    this.rows = rows;
    this.arrange();
  }

  /** @param {Column} column */
  isShown(column) {
    return column.id === "name" || (this.chosen[column.id] ?? column.isUsual);
  }

  /** @param {Column} column @param {boolean} isShown */
  choose(column, isShown) {
    this.chosen[column.id] = isShown;
    remember("columns", this.chosen);
    this.arrange();
  }

  /** The first click puts the best first, and the next turns that round. @param {Column} column */
  sortBy(column) {
    const highestFirst = this.order?.id === column.id ? !this.order.highestFirst : column.highestFirst;
    this.order = { id: column.id, highestFirst };
    if (column.kind === "best" || column.kind === "metric") {
      this.groupsSweeps = false; // or a sweep's worst trial would stand above better runs
      this.groupButton.ariaPressed = "false";
    }
    this.element.scrollTop = 0;
    this.arrange();
  }

  /** Sort and group the rows into lines, and draw them. A sweep stands where its first trial would. */
  arrange() {
    const column = this.listing.columns.find(({ id }) => id === this.order?.id);
    const sorted = column && this.order ? sortRows(this.rows, column, this.order.highestFirst) : this.rows;
    const sweepOf = (/** @type {Row} */ row) => (this.groupsSweeps && row.sweepDir) || row;
    const allTrials = Map.groupBy(this.listing.rows, sweepOf);
    this.settings = [];
    const grouped = [...Map.groupBy(sorted, sweepOf)].flatMap(([dir, trials]) => {
      if (typeof dir !== "string") return /** @type {(Row | Group | Setting)[]} */ (trials);
      return [
        { dir, name: trials[0].sweep ?? "", trials, all: allTrials.get(dir) ?? [] },
        ...(this.folded.has(dir) ? [] : this.groupRepeats(trials, column)),
      ];
    });
    this.lines = this.isOneSweep ? this.groupRepeats(sorted, column) : grouped;
    this.repeats = new Set(this.settings.flatMap(({ repeats }) => repeats));
    this.columns = this.listing.columns.filter((each) => this.isShown(each));
    this.element.style.setProperty(
      "--widths",
      `${this.canTick ? 28 : 4}px ${this.columns.map((each) => this.widthOf(each)).join(" ")}`,
    );
    this.body.style.height = `${ROW_HEIGHT * this.lines.length}px`;
    fill(this.empty, !this.lines.length && quiet(this.listing.rows.length ? "No run matches." : "No runs yet."));
    this.drawHead();
    this.drawLines();
  }

  /**
   * Put a line above the trials of each setting that has several. By a result, settings sort by their mean.
   * @param {Row[]} trials
   * @param {Column | undefined} column
   * @returns {(Row | Setting)[]}
   */
  groupRepeats(trials, column) {
    const groups = [...Map.groupBy(trials, settingOf)];
    if (groups.length === trials.length) return trials;
    if (column?.kind === "best" || column?.kind === "metric") {
      const sign = this.order?.highestFirst ? -1 : 1;
      const key = (/** @type {Row[]} */ runs) => {
        const numbers = numbersOf(runs, column);
        return numbers.length ? (sign * numbers.reduce((sum, each) => sum + each)) / numbers.length : Number.MAX_VALUE;
      };
      groups.sort(([, one], [, other]) => key(one) - key(other));
    }
    return groups.flatMap(([dir, repeats]) => {
      if (typeof dir !== "string" || repeats.length === 1) return /** @type {(Row | Setting)[]} */ (repeats);
      this.settings.push({ dir, repeats });
      return [{ dir, repeats }, ...(this.foldedSettings.has(dir) ? [] : repeats)];
    });
  }

  /** A column's width for CSS, from a sample of the rows. @param {Column} column */
  widthOf(column) {
    const { rows } = this.listing;
    const stride = Math.ceil(rows.length / 100);
    const lengths = rows.filter((_, index) => index % stride === 0).map((row) => column.text(row).length);
    lengths.push(...this.settings.slice(0, 50).map(({ repeats }) => 1.15 * repeatsText(repeats, column).length)); // in bold
    const letters = Math.min(Math.max(column.title.length + 1, ...lengths), column.id === "name" ? 44 : 30);
    const indent = column.id === "name" && this.settings.length ? 16 : 0;
    return `${Math.ceil(7.4 * letters) + indent + (["name", "status"].includes(column.id) ? 34 : 20)}px`;
  }

  /** @param {Row[]} rows @param {string} label */
  tickBox(rows, label) {
    const dirs = rows.filter((row) => row.status !== "damaged").map((row) => row.dir);
    const box = h("input", {
      type: "checkbox",
      ariaLabel: label,
      checked: this.areTicked(rows),
      disabled: !dirs.length,
    });
    box.onchange = () => {
      for (const dir of dirs) {
        if (box.checked) this.ticked.add(dir);
        else this.ticked.delete(dir);
      }
      this.drawHead();
      this.drawLines();
      this.onTick();
    };
    return h("label", "ek-tick", this.canTick && box);
  }

  /** @param {Row[]} rows */
  areTicked(rows) {
    return (
      this.ticked.size > 0 &&
      rows.length > 0 &&
      rows.every((row) => this.ticked.has(row.dir) || row.status === "damaged")
    );
  }

  drawHead() {
    const from = [
      this.columns.map(({ id }) => id),
      this.order,
      this.areTicked(this.rows),
      this.rows.map(({ dir }) => dir),
    ];
    refill(this.head, from, () => [
      this.tickBox(this.rows, "Tick all"),
      ...this.columns.map((column) => {
        const sorter = h(
          "button",
          { type: "button", title: column.title, onclick: () => this.sortBy(column) },
          column.title,
        );
        const cell = h("div", { role: "columnheader", className: `ek-${column.kind}-column` }, sorter);
        if (this.order?.id === column.id) cell.ariaSort = this.order.highestFirst ? "descending" : "ascending";
        return cell;
      }),
    ]);
  }

  drawLines() {
    const first = Math.max(Math.floor(this.element.scrollTop / ROW_HEIGHT) - 10, 0);
    const inSight = this.lines.slice(
      first,
      first + Math.ceil(Math.max(this.element.clientHeight, 600) / ROW_HEIGHT) + 20,
    );
    const before = this.drawn;
    this.drawn = new Map();
    for (const line of inSight) {
      const element = before.get(line.dir) ?? h("div", { role: "row" });
      if ("trials" in line) this.drawGroup(element, line);
      else if ("repeats" in line) this.drawSetting(element, line);
      else this.drawRow(element, line);
      this.drawn.set(line.dir, element);
    }
    this.body.style.paddingTop = `${ROW_HEIGHT * first}px`;
    refill(this.body, [...this.drawn.keys()], () => [...this.drawn.values()]);
  }

  /**
   * Draw a run's line. Each cell is replaced only if it has changed, since a click is lost on an element that goes away.
   * @param {HTMLElement} element
   * @param {Row} row
   */
  drawRow(element, row) {
    element.className = `ek-line ek-run-line${this.groupsSweeps && row.sweepDir ? " ek-trial" : ""}`;
    element.classList.toggle("ek-repeat", this.repeats.has(row));
    const open = () => row.status !== "damaged" && this.context.app.open(["run", row.dir]);
    refill(element, [this.columns.map(({ id }) => id), this.ticked.has(row.dir)], () => [
      this.tickBox([row], `Tick ${row.name}`),
      ...this.columns.map(({ kind }) => h("div", { role: "cell", className: `ek-${kind}-column` })),
    ]);
    this.columns.forEach((column, index) => {
      const cell = /** @type {HTMLElement} */ (element.children[index + 1]);
      const text = column.id === "status" && row.isStalled ? "stalled" : column.text(row);
      cell.title = text;
      cell.onclick = (event) => event.detail > 1 || String(getSelection()) || open(); // selecting text opens nothing
      refill(cell, text, () => {
        if (column.id === "name") return [h("button", { type: "button", className: "ek-link" }, text)];
        return [column.id === "status" ? stateBadge(text) : text];
      });
    });
  }

  /**
   * A heading that hides and shows the lines under it, by putting `dir` into `folded` or taking it out.
   * @param {string} label
   * @param {Set<string>} folded
   * @param {string} dir
   */
  foldButton(label, folded, dir) {
    const isFolded = folded.has(dir);
    const onclick = () => {
      if (isFolded) folded.delete(dir);
      else folded.add(dir);
      this.arrange();
    };
    return h("button", { type: "button", className: "ek-fold", ariaExpanded: String(!isFolded), onclick }, label);
  }

  /** @param {HTMLElement} element @param {Setting} setting */
  drawSetting(element, { dir, repeats }) {
    element.className = `ek-line ek-setting-line${this.groupsSweeps ? " ek-trial" : ""}`;
    const isFolded = this.foldedSettings.has(dir);
    const name = formatCount(repeats.length, "seed");
    refill(element, [this.columns.map(({ id }) => id), isFolded, this.areTicked(repeats), name], () => [
      this.tickBox(repeats, `Tick the seeds of ${repeats[0].name}`),
      ...this.columns.map(({ kind }) => h("div", { role: "cell", className: `ek-${kind}-column` })),
    ]);
    this.columns.forEach((column, index) => {
      const text = column.id === "name" ? name : repeatsText(repeats, column);
      refill(/** @type {HTMLElement} */ (element.children[index + 1]), text, () => {
        if (column.id === "status") return [text && stateBadge(text)];
        if (column.id !== "name") return [text];
        return [this.foldButton(text, this.foldedSettings, dir)];
      });
    });
  }

  /** @param {HTMLElement} element @param {Group} group */
  drawGroup(element, { dir, name, trials, all }) {
    element.className = "ek-line ek-sweep-line";
    const isFolded = this.folded.has(dir);
    refill(element, [isFolded, this.areTicked(trials), trials.map((row) => row.dir)], () => {
      const heading = this.foldButton(name, this.folded, dir);
      const plots =
        this.context.canAct && button("plots", () => this.context.app.open(["sweep", dir]), { className: "ek-link" });
      return [
        this.tickBox(trials, `Tick ${name}`),
        h(
          "div",
          { className: "ek-row", role: "cell" },
          heading,
          h("span", "ek-count", formatCount(trials.length, "run")),
          plots,
          h("span", "ek-row"),
        ),
      ];
    });
    showSweepControls(/** @type {HTMLElement} */ (element.lastElementChild?.lastElementChild), dir, all, this.messages);
  }
}
