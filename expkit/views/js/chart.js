// One chart of a board: its heading, its curves with their detail, and what the pointer does on it.

import { beginDrawing } from "./axes.js";
import { saveCsv, savePng } from "./chart_export.js";
import { button, fill, h, pointerIn, refill, setText, swatch, toggle } from "./dom.js";
import { formatNumber } from "./format.js";
import { drawLinePlot } from "./line_plot.js";
import { Points } from "./points.js";
import { pointsAt, readout, targetAt } from "./readout.js";
import { meanSeries } from "./repeats.js";
import { clamp, nearestIndex } from "./scale.js";

/** @import { Board } from "./board.js" */
/** @import { Look, Plot, Series } from "./line_plot.js" */
/** @import { Range } from "./scale.js" */
/** @typedef {{id: string, title: string, group: string, names: string[], unit: string}} ChartSpec */

/**
 * What tells a metric from the others in its chart: "val" for `val/loss`, or "train step" for `train_loss_step`.
 * @param {string} name
 * @param {string[]} names
 */
function shortName(name, names) {
  const prefixes = new Set(names.map((each) => each.split("/")[0]));
  if (names.every((each) => each.includes("/")) && prefixes.size === names.length) return name.split("/")[0];
  const words = (/** @type {string} */ text) => text.split(/[/_]/);
  const own = words(name).filter((word, index) => !index || !names.every((each) => words(each).includes(word)));
  return own.join(" ");
}

const DRAG = 8; // pixels that the pointer must move for a drag
const ALL_POINTS = 1_000_000;
const CSV_PATIENCE = 4000; // milliseconds

export class Chart {
  isVisible = false;
  isStale = true;
  isLarge = false;
  /** @type {boolean | null} Null follows the board. */
  logY = null;
  /** @type {Range | null} */
  yZoom = null;
  /** @type {Plot | null} What was last drawn. */
  plot = null;
  /** @type {{x: number, y: number} | null} */
  dragStart = null;
  /** @type {Map<string, Points>} By label. */
  details = new Map();
  detailAsked = ""; // what the last request for detail depended on, so that it is not made twice
  isFetching = false;
  /** @type {Board["picked"]} What a double click puts back, since its clicks have picked a step. */
  pickedBefore = null;
  sizeButton = toggle("enlarge", false, (on) => this.enlarge(on));

  title = h("span", "ek-chart-title");
  canvas = h("canvas");
  legend = h("div", "ek-chart-legend");
  cursor = h("div", { className: "ek-cursor", hidden: true });
  picked = h("div", { className: "ek-picked", hidden: true });
  band = h("div", { className: "ek-band", hidden: true });
  dots = h("div");
  notice = h("div", "ek-chart-notice");
  area = h("div", "ek-plot", this.canvas, this.picked, this.cursor, this.band, this.dots, this.notice);

  /** @param {Board} board @param {ChartSpec} spec */
  constructor(board, spec) {
    this.board = board;
    this.spec = spec;
    this.logButton = toggle("log", false, (on) => this.restyle({ logY: on, yZoom: null }), "Logarithmic y axis");
    this.pinButton = toggle("pin", board.isPinned(spec), (on) => board.pin(this.spec, on), "Keep at the top");
    const tools = h(
      "div",
      "ek-chart-tools",
      this.logButton,
      button("PNG", () => savePng(this.heading, this.series(), board.editsOf, this.look), {
        title: "Save as a picture",
      }),
      button("CSV", () => this.saveTable(), { title: "Save the values" }),
      this.pinButton,
      this.sizeButton,
    );

    const head = h(
      "div",
      "ek-chart-head",
      this.title,
      spec.unit && h("span", "ek-quiet", spec.unit),
      this.legend,
      tools,
    );
    this.element = h("div", { className: "ek-chart", role: "figure" }, head, this.area);
    this.element.dataset.id = spec.id;
    this.area.onpointerdown = (event) => this.press(event);
    this.area.onpointermove = (event) => (this.dragStart ? this.drag(event) : this.hover(event));
    this.area.onpointerup = (event) => this.release(event);
    this.area.onpointercancel = () => this.endDrag();
    this.area.onpointerleave = () => this.leave();
    this.area.onmousedown = (event) => {
      if (event.detail === 1) this.pickedBefore = board.picked;
    };
    this.area.ondblclick = () => {
      board.pick(this.pickedBefore);
      board.resetZoom();
    };
    this.element.onkeydown = (event) => {
      if (event.key === "Escape" && this.isLarge) this.sizeButton.click();
    };
  }

  /** @param {ChartSpec} spec The same chart, perhaps with more curves. */
  setSpec(spec) {
    this.spec = spec;
    this.element.ariaLabel = spec.title;
    this.title.title = spec.title;
    setText(this.title, spec.title);
  }

  get heading() {
    return this.spec.unit ? `${this.spec.title} (${this.spec.unit})` : this.spec.title;
  }

  /** @returns {Look} */
  get look() {
    return { ...this.board.look, logY: this.logY ?? this.board.look.logY, yZoom: this.yZoom };
  }

  /** Every curve that has arrived and has points, hidden or not. @returns {Series[]} */
  outlines() {
    const { runs, context } = this.board;
    const curves = runs.flatMap(({ label }, run) =>
      this.spec.names.map((name, index) => ({
        run,
        name,
        label: runs.length > 1 ? label : name,
        colour: this.board.colourOf(run, index),
        points: context.state.get(`curve/${run}/${name}`),
      })),
    );
    return curves.filter(({ points }) => points?.length);
  }

  /** The curves to draw: each run's or each setting's mean, and the branches that rollbacks have abandoned. */
  series() {
    const { board } = this;
    const logged = this.loggedSeries();
    if (!board.showsMeans) return [...logged, ...logged.flatMap((series) => this.abandoned(series))];
    const bySetting = Map.groupBy(logged, ({ run }) => board.runs[run].setting ?? "");
    return [...bySetting].map(([label, members]) => meanSeries(members, label)).filter(({ points }) => points.length);
  }

  /** The branches of a curve that rollbacks have undone. @param {Series} series @returns {Series[]} */
  abandoned(series) {
    const rollbacks = this.board.editsOf(series.run).filter(([, key, , , text]) => text && key === "rollback");
    const branches = rollbacks.map((_, number) => ({
      ...series,
      label: `${series.label}, abandoned`,
      points: this.board.context.state.get(`curve/${series.run}.${number}/${series.name}`),
      isAbandoned: true,
    }));
    return branches.filter(({ points }) => points?.length);
  }

  /** The runs' curves that are not hidden, in as much detail as has arrived. */
  loggedSeries() {
    const shown = this.outlines().filter(({ run, label }) => !this.board.hidden.has(label) && this.board.isShown(run));
    return shown.map((series) => {
      const detail = this.details.get(series.label);
      return detail ? { ...series, points: series.points.withDetail(detail) } : series;
    });
  }

  /** @param {Partial<Chart>} changes */
  restyle(changes) {
    Object.assign(this, changes, { isStale: true });
    this.board.paint();
  }

  /** @param {boolean} isLarge */
  enlarge(isLarge) {
    this.isLarge = isLarge;
    setText(this.sizeButton, isLarge ? "shrink" : "enlarge");
    this.board.arrange();
    this.element.scrollIntoView({ block: "nearest" });
    this.sizeButton.focus({ preventScroll: true });
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.area;
    if (!width) return;
    this.isStale = false;
    const { board, look } = this;
    const missing = this.spec.names.filter((name) => !board.context.state.get(`curve/0/${name}`));
    board.ask(missing);
    this.fetchDetail(width);

    const series = this.series();
    const pen = beginDrawing(this.canvas, width, height);
    this.plot = series.length
      ? drawLinePlot(pen, width, height, series, board.editsOf, look, board.context.app.theme)
      : null;
    if (missing.length) setText(this.notice, "Loading…");
    else setText(this.notice, series.length ? "" : "No curve to show.");
    this.logButton.ariaPressed = String(look.logY);
    this.drawLegend();
    this.showPicked();
    this.element.dataset.drawn = String(Boolean(this.plot));
    Object.assign(this.element, { plot: this.plot }); // for tests, which cannot read a canvas
  }

  /** The latest values of a dashboard's own run. The runs of a comparison share the board's legend. */
  drawLegend() {
    if (this.board.context.state.get("page").kind !== "run") return;
    const outlines = this.outlines().filter(({ run }) => run === this.board.runs.length - 1);
    const labels = outlines.map(({ label }) => [label, this.board.hidden.has(label)]);
    refill(this.legend, labels, () =>
      outlines.map(({ label, colour }) => {
        if (this.spec.names.length === 1) return h("span", "", h("b"));
        const entry = this.board.legendEntry(label, colour, shortName(label, this.spec.names));
        entry.append(h("b"));
        return entry;
      }),
    );
    this.legend.querySelectorAll("b").forEach((element, index) => {
      const { points } = outlines[index];
      setText(element, formatNumber(points.value[points.length - 1]));
    });
  }

  /**
   * @param {Series[]} series
   * @param {number} limit
   * @returns {Promise<Points[]>}
   */
  async queryDetail(series, limit) {
    const { xZoom, byTime } = this.board.look;
    const [low, high] = xZoom ?? [-Number.MAX_VALUE, Number.MAX_VALUE];
    const curves = series.map(({ run, name }) => [run, name]);
    const answer = await this.board.context.query("detail", { curves, low, high, by_time: byTime, limit });
    return answer.map(Points.from);
  }

  /** Ask for more points than the outlines have, if the chart is zoomed or large. @param {number} width */
  async fetchDetail(width) {
    const { xZoom, byTime } = this.board.look;
    const thinned = this.outlines().filter(({ points }) => points.isThinned);
    if (!thinned.length || !(xZoom || this.isLarge) || !this.board.context.canAct) {
      this.details.clear();
      this.detailAsked = "";
      return;
    }
    // Only a curve that ends inside the window gains points there. A resume, which may rewind one, changes `attempts`.
    const growing = thinned.map(({ points }) =>
      !xZoom || points.xs(byTime)[points.length - 1] <= xZoom[1] ? points.count : 0,
    );
    const wanted = JSON.stringify([xZoom, byTime, this.isLarge, growing, this.board.context.state.get("attempts")]);
    if (wanted === this.detailAsked || this.isFetching) return;
    this.detailAsked = wanted;
    this.isFetching = true;
    const details = await this.queryDetail(thinned, Math.max(4 * width, 2000)).catch(() => []);
    this.restyle({
      isFetching: false,
      details: new Map(details.map((points, index) => [thinned[index].label, points])),
    });
  }

  /** Save a CSV file of all logged points, or if those cannot be had soon, of the ones that the browser has. */
  async saveTable() {
    const { board, look } = this;
    let series = this.loggedSeries();
    if (series.some(({ points }) => points.isThinned)) {
      /** @type {Promise<Points[]>} */
      const patience = new Promise((resolve) => setTimeout(resolve, CSV_PATIENCE, []));
      const whole = await Promise.race([this.queryDetail(series, ALL_POINTS).catch(() => []), patience]);
      series = series.map((each, index) => ({ ...each, points: whole[index] ?? each.points }));
    }
    saveCsv(
      this.spec.title,
      series,
      board.runs.map(({ label }) => label),
      look,
    );
  }

  /**
   * Put an upright line at a place on the x axis, or hide it.
   * @param {HTMLElement} line
   * @param {number | null} x
   */
  place(line, x) {
    const isInside = this.plot !== null && x !== null && x >= this.plot.x.range[0] && x <= this.plot.x.range[1];
    line.hidden = !isInside;
    if (isInside) line.style.transform = `translateX(${Math.round(this.plot?.x.toPixel(x) ?? 0)}px)`;
  }

  showPicked() {
    const { picked, look } = this.board;
    const points = this.plot?.lines.find((line) => line.run === picked?.run)?.points;
    let x = null;
    if (picked && !look.byTime) x = picked.step;
    else if (picked && points) x = points.time[nearestIndex(points.step, picked.step)];
    this.place(this.picked, x);
  }

  /** @param {PointerEvent} event */
  hover(event) {
    const { plot } = this;
    const target = plot && targetAt(plot, pointerIn(this.area, event));
    if (!plot || !target) return;
    this.board.showCursor(target.line.xs[target.index]);
    this.board.context.app.tooltip.show(event, ...readout(plot, target));
    const inside = pointsAt(plot, target).filter(
      ({ line, index }) => line.xs[index] >= plot.x.range[0] && line.xs[index] <= plot.x.range[1],
    );
    const dots = inside.map(({ line, index }) => {
      const dot = swatch(line.colour);
      const top = clamp(plot.y.toPixel(line.points.value[index]) || 0, plot.y.pixels[1], plot.y.pixels[0]);
      dot.style.transform = `translate(${plot.x.toPixel(line.xs[index])}px, ${top}px)`;
      return dot;
    });
    fill(this.dots, ...dots);
  }

  leave() {
    fill(this.dots);
    this.board.showCursor(null);
    this.board.context.app.tooltip.hide();
  }

  /** @param {PointerEvent} event */
  press(event) {
    if (event.button !== 0) return;
    this.dragStart = pointerIn(this.area, event);
    this.area.setPointerCapture(event.pointerId);
  }

  /** The pixels that a drag covers on each axis, or null where it has hardly moved. @param {PointerEvent} event */
  dragged(event) {
    const end = pointerIn(this.area, event);
    const start = this.dragStart ?? end;
    /**
     * @param {"x" | "y"} axis
     * @param {number} least
     * @returns {Range | null}
     */
    const covered = (axis, least) => {
      if (!this.plot || Math.abs(end[axis] - start[axis]) < least) return null;
      const { pixels } = this.plot[axis];
      const inside = [start[axis], end[axis]].map((pixel) => clamp(pixel, Math.min(...pixels), Math.max(...pixels)));
      return inside[0] === inside[1] ? null : [Math.min(...inside), Math.max(...inside)];
    };
    return { x: covered("x", DRAG), y: covered("y", 2.5 * DRAG) }; // a hand that drags sideways wavers
  }

  /** @param {PointerEvent} event */
  drag(event) {
    const { x, y } = this.dragged(event);
    this.band.hidden = !x && !y;
    if (!this.plot || this.band.hidden) return;
    this.leave();
    const [left, right] = x ?? this.plot.x.pixels;
    const [top, bottom] = y ?? [...this.plot.y.pixels].reverse();
    Object.assign(this.band.style, {
      left: `${left}px`,
      width: `${right - left}px`,
      top: `${top}px`,
      height: `${bottom - top}px`,
    });
  }

  endDrag() {
    this.dragStart = null;
    this.band.hidden = true;
  }

  /** A drag zooms, and a click picks a step. @param {PointerEvent} event */
  release(event) {
    const { plot, dragStart, board } = this;
    const { x, y } = this.dragged(event);
    this.endDrag();
    if (!plot || !dragStart) return;
    if (y) this.yZoom = [plot.y.toValue(y[1]), plot.y.toValue(y[0])];
    if (x || y) {
      board.restyle(x ? { xZoom: [plot.x.toValue(x[0]), plot.x.toValue(x[1])] } : {});
      return;
    }
    const target = targetAt(plot, dragStart);
    if (target) board.pick({ run: target.line.run, step: target.line.points.step[target.index] });
  }
}
