// The heat map of the gradients: a row for each parameter, and a column for each step.
import { element, whenLaidOut } from "./dom.js";
import { NO_COLOUR, RAMP, colourOf, decades, numberText } from "./scale.js";

const MEASURES = { norms: "Gradient norm", ratios: "Update ratio" };
const AXIS_LABELS = 5;
const MANY_ROWS = 20;
const MOVES = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [-MANY_ROWS, 0],
  PageDown: [MANY_ROWS, 0],
  Home: [0, -Infinity],
  End: [0, Infinity],
};

const clamped = (index, items) => Math.max(0, Math.min(index, items.length - 1));
const swatch = (mark) => element("i", { class: "ipi-swatch", "data-mark": mark });

export class HeatMap {
  measure = "norms";
  onlyTroubled = false;

  constructor(isOpen) {
    this.summary = element("span");
    this.legend = element("div", { class: "ipi-legend" });
    this.axis = element("div", { class: "ipi-axis ipi-muted" });
    this.cursor = element("i", { class: "ipi-cursor" });
    this.readout = element("div", { class: "ipi-readout", role: "status" });
    this.notice = element("div", { class: "ipi-muted" });
    this.map = element("div", {
      class: "ipi-map",
      role: "application",
      "aria-label": "Gradients by parameter and step. The arrow keys read the values.",
      tabindex: 0,
      onkeydown: (event) => this.press(event),
    });
    const onchange = ({ target }) => this.change({ onlyTroubled: target.checked });
    const box = element("input", { type: "checkbox", onchange });
    this.filter = element("label", {}, box, "Only those that do not train");
    const name = `ipi-${Math.random()}`;
    const switches = Object.entries(MEASURES).map(([measure, label]) => {
      const onchange = () => this.change({ measure });
      const checked = measure === this.measure;
      return element("label", {}, element("input", { type: "radio", name, checked, onchange }), label);
    });
    this.node = element(
      "details",
      { class: "ipi-picture", open: isOpen, ontoggle: () => this.rows || this.draw() },
      element("summary", {}, element("b", {}, "Gradients"), " ", this.summary),
      element("div", { class: "ipi-bar" }, switches, this.filter),
      this.map,
      this.readout,
      this.legend,
      this.notice,
    );
  }

  /** Shows a picture, or a finer one of the same history, and keeps the user's choices. */
  load(picture) {
    Object.assign(this, { picture, rows: null, chosen: null });
    this.summary.textContent = picture.summary;
    const coarse = " A finer picture comes from the kernel when it is idle, if it still holds one.";
    this.notice.textContent = picture.notice + (picture.isCoarse ? coarse : "");
    const troubled = picture.rows.filter((row) => row.troubles.length).length;
    this.filter.hidden = !troubled || picture.rows.length <= MANY_ROWS;
    this.onlyTroubled &&= !this.filter.hidden;
    this.draw();
  }

  change(choices) {
    Object.assign(this, choices);
    this.draw();
  }

  draw() {
    if (!this.node.open) return;
    const { rows, columns } = this.picture;
    this.range = decades(rows.flatMap((row) => row[this.measure]));
    this.rows = rows.filter((row) => !this.onlyTroubled || row.troubles.length);
    this.marks = new Set();
    this.map.style.setProperty("--columns", columns.length);
    this.strips = this.rows.map((row) => this.strip(row));
    this.map.replaceChildren(this.axisNode(), ...this.rows.map((_, index) => this.rowNode(index)));
    this.drawLegend();
    const { row, column } = this.rows.includes(this.chosen?.row) ? this.chosen : this.worstCell();
    this.choose(row, column);
    whenLaidOut(this.map, () => this.reveal());
  }

  /** Where the worst state is first seen. */
  worstCell() {
    for (const state of this.picture.states.keys()) {
      const firsts = this.rows.map((row) => ({ row, column: row.states.indexOf(state) }));
      const found = firsts.filter(({ column }) => column >= 0).sort((a, b) => a.column - b.column);
      if (found.length) return found[0];
    }
    return { row: this.rows[0], column: 0 };
  }

  axisNode() {
    const { columns } = this.picture;
    const every = Math.ceil(columns.length / AXIS_LABELS);
    const labels = columns.map(
      ([first], n) => n % every === 0 && element("span", { style: `--from:${n}` }, first.toLocaleString("en")),
    );
    this.axis.replaceChildren(...labels.filter(Boolean));
    const title = element("span", { class: "ipi-muted" }, "Step");
    return element("div", { class: "ipi-map-head" }, element("span"), title, this.axis);
  }

  rowNode(index) {
    const { module, name, members, troubles } = this.rows[index];
    const isFirst = module !== this.rows[index - 1]?.module;
    const words = troubles.map(([state, often]) =>
      element("div", {}, element("b", {}, state), " ", element("small", {}, often)),
    );
    return element(
      "div",
      { class: "ipi-map-row", "data-first": isFirst },
      element("span", { class: "ipi-module", title: module }, element("bdi", {}, module)),
      element("span", { title: name }, name, members > 1 && element("small", {}, ` ×${members}`)),
      this.strips[index],
      element("span", { class: "ipi-words" }, words),
    );
  }

  /** The colours are the pixels of a canvas. Each run of cells without one is a pattern on top. */
  strip(row) {
    const { columns } = this.picture;
    const canvas = element("canvas", { width: columns.length, height: 1 });
    const pixels = new ImageData(columns.length, 1);
    const runs = [];
    for (const column of columns.keys()) {
      const mark = this.markOf(row, column);
      const last = runs.at(-1);
      if (!mark) pixels.data.set(colourOf(row[this.measure][column], this.range), 4 * column);
      else if (last?.mark === mark && last.to === column) last.to += 1;
      else runs.push({ mark, from: column, to: column + 1 });
    }
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    for (const { mark } of runs) this.marks.add(mark);
    const patterns = runs
      .filter(({ mark }) => mark !== "no value")
      .map(({ mark, from, to }) => element("i", { "data-mark": mark, style: `--from:${from};--to:${to}` }));
    const point = ({ clientX, currentTarget }) => {
      const { left, width } = currentTarget.getBoundingClientRect();
      this.choose(row, clamped(Math.floor(((clientX - left) / width) * columns.length), columns));
    };
    return element("div", { class: "ipi-strip", onpointermove: point, onpointerdown: point }, canvas, patterns);
  }

  /** What a cell shows in place of a colour, if anything. */
  markOf(row, column) {
    const state = this.picture.states[row.states[column]];
    if (state !== "trains") return state ?? "no value";
    return NO_COLOUR.get(row[this.measure][column]);
  }

  drawLegend() {
    const [low, high] = this.range?.map((power) => numberText(10 ** power)) ?? [];
    const colours = RAMP.map((colour) => `rgb(${colour})`);
    const ramp = element("i", { class: "ipi-ramp", style: `background:linear-gradient(90deg,${colours})` });
    const scale = this.range ? [element("span", {}, low, ramp, `${high}, log scale`)] : [];
    const marks = [...this.marks].sort().map((mark) => element("span", {}, swatch(mark), mark));
    this.legend.replaceChildren(...scale, ...marks);
  }

  choose(row, column) {
    this.chosen = { row, column };
    this.cursor.style.cssText = `--from:${column};--to:${column + 1}`;
    const strip = this.strips[this.rows.indexOf(row)];
    if (this.cursor.parentNode !== strip) strip.append(this.cursor);
    const [first, last] = this.picture.columns[column].map((step) => step.toLocaleString("en"));
    const state = this.picture.states[row.states[column]];
    const values = Object.entries(MEASURES).map(
      ([measure, label]) => `${label.toLowerCase()} ${numberText(row[measure][column])}`,
    );
    const name = [row.module, row.name].filter(Boolean).join(row.name.startsWith("[") ? "" : ".");
    const said = [
      first === last ? `step ${first}` : `steps ${first}–${last}`,
      ...(state ? [state, ...values] : ["no part in it"]),
    ];
    const group = row.members > 1 ? ` (worst of ${row.members})` : "";
    this.readout.replaceChildren(element("b", {}, name), [group, ...said].join(" · "));
  }

  /** Scrolls the map to the chosen row, and leaves the notebook where it is. */
  reveal() {
    const { offsetTop, offsetHeight } = this.cursor.closest(".ipi-map-row");
    const highest = offsetTop - 2 * this.axis.offsetHeight;
    const lowest = offsetTop + 2 * offsetHeight - this.map.clientHeight;
    this.map.scrollTop = Math.min(highest, Math.max(this.map.scrollTop, lowest));
  }

  press(event) {
    if (!(event.key in MOVES)) return;
    const [down, right] = MOVES[event.key];
    const row = this.rows[clamped(this.rows.indexOf(this.chosen.row) + down, this.rows)];
    this.choose(row, clamped(this.chosen.column + right, this.picture.columns));
    this.reveal();
    event.preventDefault();
    event.stopPropagation();
  }
}
