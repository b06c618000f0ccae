// The rows of a table of runs, and its columns: the kit's fields, the configs' keys and the metrics.

import { formatDate, formatNumber, formatSize } from "./format.js";

/** @import { PageState } from "./page_state.js" */

/**
 * @typedef {object} Row See pages/rows.py.
 * @property {string} name
 * @property {string} dir
 * @property {string} status
 * @property {number} place In the list that the table was given.
 * @property {number | null} step
 * @property {number | null} total
 * @property {number | null} started
 * @property {string | null} metric The monitored one.
 * @property {string | null} mode
 * @property {number | null} best
 * @property {number | null} size
 * @property {string[]} tags
 * @property {string | null} note
 * @property {string | null} parent
 * @property {string | null} sweep
 * @property {string | null} sweepDir
 * @property {boolean} [isPruned] It has stopped at a rung of its sweep's scheduler.
 * @property {boolean} [isStalled] It is running, but has taken no step for a while.
 * @property {Record<string, unknown>} config What differs from the base.
 * @property {string[]} lacks The base's keys that this run does not have.
 * @property {Record<string, number | string>} metrics The latest values.
 */

/**
 * @typedef {object} Column
 * @property {string} id
 * @property {string} title
 * @property {"field" | "best" | "metric" | "config"} kind
 * @property {(row: Row) => any} value Undefined where the run has none.
 * @property {(row: Row) => string} text
 * @property {boolean} highestFirst Whether that is the best, or the newest.
 * @property {boolean} isUsual Whether it is shown unless the user says otherwise.
 * @property {boolean} [varies] For a key of the config, whether the runs differ in it.
 */

/** @typedef {{rows: Row[], columns: Column[]}} Listing */

const HIGHER_IS_BETTER =
  /acc|f1|auc|bleu|rouge|iou|dice|map\b|precision|recall|psnr|ssim|reward|return|score|top\d|per_sec/i;
const MOST_USUAL = { metric: 3, config: 8 };

/** @param {object} object @param {string} key */
function own(object, key) {
  return Object.hasOwn(object, key) ? /** @type {any} */ (object)[key] : undefined;
}

/** @param {Row[]} rows @returns {Column[]} */
function fieldColumns(rows) {
  /** @type {Partial<Record<keyof Row, (row: Row) => string>>} */
  const texts = {
    step: ({ step, total }) => formatNumber(step ?? 0) + (total && total !== step ? ` / ${formatNumber(total)}` : ""),
    started: ({ started }) => formatDate(started ?? 0),
    size: ({ size }) => formatSize(size ?? 0),
    tags: ({ tags }) => tags.join(", "),
  };
  const usual = ["name", "status", "step", "tags", "parent", "note", "started"];
  const names = /** @type {(keyof Row)[]} */ ([...usual, "size", "sweep", "total", "best", "metric", "mode", "dir"]);
  return names.map((name) => {
    const value = (/** @type {Row} */ row) => row[name] ?? undefined;
    const text = (/** @type {Row} */ row) =>
      value(row) === undefined ? "" : (texts[name]?.(row) ?? String(row[name]));
    const isUsual = usual.includes(name) && rows.some(text);
    return {
      id: name,
      title: name,
      kind: "field",
      value,
      text,
      highestFirst: ["step", "started", "size"].includes(name),
      isUsual,
    };
  });
}

/**
 * @param {Column["kind"]} kind
 * @param {string} title
 * @param {(row: Row) => number | string | undefined} get
 * @param {boolean} highestFirst
 * @param {boolean} isUsual
 * @returns {Column}
 */
function numberColumn(kind, title, get, highestFirst, isUsual) {
  const value = (/** @type {Row} */ row) => (get(row) === undefined ? undefined : Number(get(row)));
  const text = (/** @type {Row} */ row) => (get(row) === undefined ? "" : formatNumber(Number(get(row))));
  return { id: `${kind}:${title}`, title, kind, value, text, highestFirst, isUsual };
}

/**
 * One for the best value of each monitored metric, and one for the latest value of every metric.
 * @param {Row[]} rows
 */
function metricColumns(rows) {
  /** @type {Map<string, string | null>} */
  const modes = new Map();
  /** @type {Set<string>} */
  const names = new Set();
  for (const row of rows) {
    if (row.metric) modes.set(row.metric, row.mode);
    for (const name in row.metrics) names.add(name);
  }
  const counts = Map.groupBy(rows, (row) => row.metric);
  const commonestFirst = [...modes].sort(
    ([one], [other]) => (counts.get(other)?.length ?? 0) - (counts.get(one)?.length ?? 0),
  );
  const best = commonestFirst.map(([name, mode]) =>
    numberColumn(
      "best",
      `best ${name}`,
      (row) => (row.metric === name ? (row.best ?? undefined) : undefined),
      mode === "max",
      true,
    ),
  );
  /** Losses, then other results, each with validation first, and last what is no result. @param {string} name */
  const rank = (name) => {
    if (/^perf\/|(^|\/)(lr|grad_norm|epoch)($|\/)/.test(name)) return 4;
    return (name.endsWith("loss") ? 0 : 2) + (name.startsWith("val") ? 0 : 1);
  };
  const sorted = [...names].sort((one, other) => rank(one) - rank(other) || (one < other ? -1 : 1));
  const latest = sorted.map((name, index) => {
    const highestFirst = modes.has(name)
      ? modes.get(name) === "max"
      : HIGHER_IS_BETTER.test(name) && !/loss|err/i.test(name);
    return numberColumn(
      "metric",
      name,
      (row) => own(row.metrics, name),
      highestFirst,
      index < MOST_USUAL.metric && rank(name) < 4,
    );
  });
  return { best, latest };
}

/**
 * A column for each key of the configs. The usual ones are the keys that have several values. Those under `run` are the
 * kit's, and count only if they are swept.
 * @param {Row[]} rows
 * @param {Record<string, unknown>} base
 * @returns {Column[]}
 */
function configColumns(rows, base) {
  const readable = rows.filter((row) => row.status !== "damaged");
  const touched = new Set(readable.flatMap((row) => [...Object.keys(row.config), ...row.lacks]));
  const keys = [...new Set([...Object.keys(base), ...touched])];
  const isTarget = (/** @type {string} */ key) => Number(/(^|\.)_?target_?$/.test(key));
  keys.sort((one, other) => isTarget(one) - isTarget(other)); // class names are long, and seldom what was varied
  let usualCount = 0;
  return keys.map((key) => {
    const value = (/** @type {Row} */ row) => {
      if (Object.hasOwn(row.config, key)) return row.config[key];
      return row.lacks.includes(key) || row.status === "damaged" ? undefined : own(base, key);
    };
    const countValues = (/** @type {Row[]} */ among) =>
      new Set(among.map(value).filter((each) => each !== undefined)).size;
    const varies = touched.has(key) && new Set(readable.map(value)).size > 1;
    const isSwept = () =>
      [...Map.groupBy(readable, (row) => row.sweepDir)].some(([sweep, trials]) => sweep && countValues(trials) > 1);
    const wasVaried = key.startsWith("run.") ? varies && isSwept() : varies;
    const isWorthShowing = wasVaried && (countValues(readable) > 1 || touched.size <= MOST_USUAL.config);
    const isUsual = isWorthShowing && usualCount < MOST_USUAL.config;
    if (isUsual) usualCount++;
    const text = (/** @type {Row} */ row) => (value(row) === undefined ? "" : String(value(row)));
    return { id: `config:${key}`, title: key, kind: "config", value, text, highestFirst: false, isUsual, varies };
  });
}

/** The rows in a page's state, with all columns that they can fill. @param {PageState} state @returns {Listing} */
export function readRows(state) {
  /** @type {Row[]} */
  const rows = state.under("row/").map(([, row]) => row);
  const key = state.get("page").keepsOrder === false ? "started" : "place";
  rows.sort((one, other) => (one[key] ?? 0) - (other[key] ?? 0));
  const [name, status, step, ...otherFields] = fieldColumns(rows);
  const { best, latest } = metricColumns(rows);
  const config = configColumns(rows, state.get("baseConfig") ?? {});
  return {
    rows,
    columns: [name, status, step, ...best, ...latest.slice(0, 1), ...config, ...latest.slice(1), ...otherFields],
  };
}

const collator = new Intl.Collator("en", { numeric: true });

/**
 * The rows in the order of a column. Whichever way it goes, numbers come first, then text, NaN, and no value.
 * @param {Row[]} rows
 * @param {Column} column
 * @param {boolean} highestFirst
 */
export function sortRows(rows, column, highestFirst) {
  const keyed = rows.map((row) => {
    const value = column.value(row);
    if (typeof value === "number") return { row, kind: Number.isNaN(value) ? 2 : 0, value, text: "" };
    const text = column.text(row);
    return { row, kind: text ? 1 : 3, value: 0, text };
  });
  const sign = highestFirst ? -1 : 1;
  keyed.sort(
    (one, other) =>
      one.kind - other.kind ||
      sign * (one.kind === 1 ? collator.compare(one.text, other.text) : one.value - other.value || 0),
  );
  return keyed.map(({ row }) => row);
}
