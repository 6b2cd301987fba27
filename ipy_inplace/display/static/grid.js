// A table that draws only the rows in view, and is worked by mouse or keyboard.
import { SYMBOLS, counted, element, markedCode } from "./dom.js";
import { SORT_KEYS, versionText } from "./trace.js";

const ROWS_IN_VIEW = 12;
const SPARE_ROWS = 10;
const KEY_STEPS = {
  ArrowDown: 1,
  ArrowUp: -1,
  PageDown: ROWS_IN_VIEW,
  PageUp: -ROWS_IN_VIEW,
  End: Infinity,
  Home: -Infinity,
};

const repeatText = (row) => (row.repeats ? ` ×${row.repeats.length.toLocaleString("en")}` : "");
const COLUMN_TEXTS = {
  step: (row) => String(row.step),
  label: (row) => row.site.label,
  event: (row) => `${row.event}${row.conflict ? " !" : ""}${repeatText(row)}`,
  operation: (row) => row.operation,
  tensor: (row) => row.tensor,
  version: versionText,
};

const rowsHigh = (count) => `calc(${count} * var(--row-height))`;

export class Grid {
  rows = [];
  selected = -1;

  /** `actions` has `sort(column)`, `select(row)` and `toggle(heading)`. */
  constructor(actions) {
    this.actions = actions;
    this.id = `ipi-${Math.random().toString(36).slice(2)}`;
    this.headers = Object.keys(SORT_KEYS).map((column) =>
      element(
        "div",
        { role: "columnheader" },
        element("button", { type: "button", onclick: () => actions.sort(column) }, column),
      ),
    );
    this.body = element("div", { class: "ipi-body" });
    this.scroller = element(
      "div",
      { class: "ipi-scroller", role: "rowgroup", tabindex: -1, onscroll: () => this.draw() },
      this.body,
    );
    this.scroller.style.maxHeight = rowsHigh(ROWS_IN_VIEW);
    this.node = element(
      "div",
      {
        class: "ipi-grid",
        role: "grid",
        "aria-label": "Trace",
        tabindex: 0,
        onkeydown: (event) => this.press(event),
      },
      element("div", { class: "ipi-row ipi-head", role: "row" }, this.headers),
      this.scroller,
    );
    // JupyterLab detaches cells that are out of view, which resets the scroll position silently.
    this.observer = new ResizeObserver(() => this.draw());
    this.observer.observe(this.scroller);
  }

  show(rows, selected, { column, descending }) {
    Object.assign(this, { rows, selected });
    for (const header of this.headers) {
      const order = descending ? "descending" : "ascending";
      header.setAttribute("aria-sort", header.textContent === column ? order : "none");
    }
    this.node.setAttribute("aria-rowcount", rows.length + 1);
    this.fitColumns(rows.filter((row) => !row.heading));
    this.body.style.height = rowsHigh(Math.max(rows.length, 1));
    this.draw();
  }

  /** Rows are drawn one by one, so each column is told the length of its longest text. */
  fitColumns(rows) {
    for (const [name, text] of Object.entries(COLUMN_TEXTS)) {
      const longest = rows.reduce((most, row) => Math.max(most, text(row).length), 0);
      this.node.style.setProperty(`--${name}`, `${longest}ch`);
    }
  }

  /** In pixels. It depends on the width, and a detached node has no style. */
  get rowHeight() {
    return parseFloat(getComputedStyle(this.node).getPropertyValue("--row-height")) || 1;
  }

  scrollTo(index) {
    const top = index * this.rowHeight;
    const lowest = top - (ROWS_IN_VIEW - 1) * this.rowHeight;
    this.scroller.scrollTop = Math.min(top, Math.max(this.scroller.scrollTop, lowest));
    this.draw();
  }

  draw() {
    const first = Math.max(Math.floor(this.scroller.scrollTop / this.rowHeight) - SPARE_ROWS, 0);
    const inView = this.rows.slice(first, first + ROWS_IN_VIEW + 2 * SPARE_ROWS);
    const nodes = inView.map((row, offset) => this.rowNode(row, first + offset));
    if (!nodes.length) nodes.push(element("div", { class: "ipi-muted" }, "No event matches."));
    this.body.replaceChildren(...nodes);
    this.node.setAttribute("aria-activedescendant", `${this.id}-${this.selected}`);
  }

  rowNode(row, index) {
    const node = element(
      "div",
      {
        id: `${this.id}-${index}`,
        class: row.heading ? "ipi-row ipi-group" : "ipi-row",
        role: "row",
        "aria-rowindex": index + 2,
        "aria-selected": String(index === this.selected),
        "aria-expanded": row.heading && String(row.heading.open),
        "data-event": row.event,
        "data-conflict": row.conflict,
        onclick: () => {
          this.node.focus({ preventScroll: true });
          this.select(index);
          if (row.heading) this.actions.toggle(row.heading);
        },
      },
      row.heading ? headingCell(row.heading) : eventCells(row),
    );
    node.style.top = rowsHigh(index);
    return node;
  }

  select(index) {
    this.selected = index;
    this.scrollTo(index);
    this.actions.select(this.rows[index]);
  }

  press(event) {
    if (event.target !== this.node || !this.rows.length) return;
    const heading = this.rows[this.selected]?.heading;
    if (event.key in KEY_STEPS) {
      const target = this.selected + KEY_STEPS[event.key];
      this.select(Math.max(0, Math.min(target, this.rows.length - 1)));
    } else if (heading && (event.key === "Enter" || event.key === " ")) {
      this.actions.toggle(heading);
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  }
}

function gridCell(title, ...content) {
  return element("div", { role: "gridcell", title }, ...content);
}

function headingCell({ source, open, saves, writes, conflicts }) {
  const counts = [counted(saves, "save"), counted(writes, "write"), counted(conflicts, "conflict")];
  return gridCell(null, element("b", {}, `${open ? "▾" : "▸"} ${source} `), counts.join(" · "));
}

function eventCells(row) {
  const { site } = row;
  const times = row.repeats && element("small", {}, repeatText(row));
  const symbol = element("span", { class: "ipi-symbol" }, SYMBOLS[row.event] ?? "");
  return [
    gridCell(row.step, String(row.step)),
    gridCell(site.file ? `${site.file}:${site.line}` : null, site.label),
    gridCell(row.conflict && "Part of a conflict", symbol, row.event, row.conflict && " !", times),
    gridCell(row.operation, row.operation),
    gridCell(row.tensor, row.tensor),
    gridCell(versionText(row), versionText(row)),
    gridCell(site.code, markedCode(site.parts)),
  ];
}
