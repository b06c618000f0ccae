// Several runs: their curves, their settings against their results, and what differs in config and code.

import { Board } from "./board.js";
import { fill, grid, h, quiet, refill, setText, swatch } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { chartsTab } from "./picked_step.js";
import { readRows } from "./rows.js";
import { stateBadge } from "./run_status.js";
import { summaryTab } from "./summary_tab.js";
import { sweepPlots } from "./sweep_plots.js";
import { countStates, Table } from "./table.js";
import { Tabs } from "./tabs.js";

/** @import { Context } from "./app.js" */
/** @import { Range } from "./scale.js" */
/** @typedef {[step: number, value: string][]} History A key's values, each with the first step that had it. */

/**
 * The values that held within a range of steps.
 * @param {History} history
 * @param {Range} steps
 */
export function valuesWithin(history, [low, high]) {
  if (low > high) return "";
  const first = history.findLastIndex(([step]) => step <= Math.max(low, 1));
  const later = history.slice(first + 1).filter(([step]) => step <= high);
  return [history[first][1], ...later.map(([step, value]) => `${value} from step ${formatNumber(step)}`)].join(", ");
}

/** The Config tab: the keys in which the shown runs differ, within the zoomed steps. @param {Board} board */
function configDifferences(board) {
  const { state } = board.context;
  const element = h("div", "ek-scroller");
  const update = () => {
    const zoom = board.look.byTime ? null : board.look.xZoom;
    const [low, high] = zoom ? [Math.max(Math.ceil(zoom[0]), 1), Math.floor(zoom[1])] : [1, Infinity];
    const runs = [...board.runs.keys()].filter((run) => board.isShown(run));
    const statusOf = (/** @type {number} */ run) => state.get(`status/${run}`);
    const lastStep = (/** @type {number} */ run) =>
      statusOf(run).isLive ? high : Math.min(Math.max(statusOf(run).step ?? 0, 1), high);
    const ahead = runs.some((run) => statusOf(run).isLive) ? ", or are still to take" : "";
    /** @type {[string, History[]][]} */
    const histories = Object.entries(state.get("configs") ?? {});
    const rows = histories
      .map(([key, byRun]) => [key, ...runs.map((run) => valuesWithin(byRun[run], [low, lastStep(run)]))])
      .filter(([, ...cells]) => new Set(cells.filter(Boolean)).size > 1);
    const scope = zoom
      ? `from step ${formatNumber(low)} to ${formatNumber(high)}, as the charts are zoomed`
      : `in the steps that the runs have taken${ahead}`;
    refill(element, [runs, rows, scope], () => {
      if (!rows.length) return [quiet(`The configs are the same ${scope}.`)];
      const names = runs.map((run) => h("span", "", swatch(board.colourOf(run)), board.runs[run].label));
      const byRun = names.map((name, index) => [name, ...rows.map((row) => row[index + 1])]);
      const table =
        rows.length < runs.length ? grid(["", ...rows.map(([key]) => key)], byRun) : grid(["", ...names], rows);
      return [quiet(`The values ${scope}.`), table];
    });
  };
  board.listeners.add(update);
  state.watch(["configs", "status/"], update);
  return element;
}

/** @param {Context} context */
function codeDifferences(context) {
  const element = h("div", "ek-scroller");
  /** @type {Record<string, string>} */
  const classes = { "+": "ek-added", "-": "ek-bad", "@": "ek-quiet" };
  context.state.watch(["code"], () => {
    /** @type {string} */
    const diff = context.state.get("code") ?? "";
    const text = h("pre");
    for (const line of diff.split("\n")) text.append(h("div", classes[line[0]] ?? "", line));
    fill(element, diff ? text : quiet("The code is the same."));
  });
  return element;
}

/** @param {Context} context */
export function comparisonPage(context) {
  const { state } = context;
  const board = new Board(context);
  // A report has one page for all of its runs, whichever were ticked.
  const isChosen = (/** @type {{dir: string}} */ { dir }) => context.canAct || state.address.includes(dir);
  board.hidden = new Set(board.runs.filter((run) => !isChosen(run)).map(({ label }) => label));
  board.drawLegend();
  const chosenRows = () => {
    const { rows, columns } = readRows(state);
    return { rows: rows.filter(isChosen), columns };
  };

  const tabs = new Tabs({
    Charts: () => chartsTab(board),
    Config: () => configDifferences(board),
    Code: () => codeDifferences(context),
    Plots: () => sweepPlots(context, (changed) => state.watch(["row/"], () => changed(chosenRows()))),
    ...(context.canAct && board.hasRepeats && { Summary: () => summaryTab(context) }),
    Runs: () => {
      const table = new Table(context, { canTick: false });
      state.watch(["row/"], () => table.setRows(chosenRows()));
      return table.element;
    },
  });
  const title = h("span", "ek-title");
  const states = h("span", "ek-row");
  state.watch(["status/"], () => {
    const statuses = state.under("status/").filter(([run]) => isChosen(board.runs[Number(run)]));
    const counts = countStates(statuses.map(([, status]) => status.state));
    setText(title, `Comparing ${formatCount(statuses.length, "run")}`);
    refill(states, counts, () => counts.map(([name, count]) => stateBadge(name, `${count} ${name}`)));
  });
  return h("div", "ek-column", h("div", "ek-row ek-headline", title, states), tabs.element);
}
