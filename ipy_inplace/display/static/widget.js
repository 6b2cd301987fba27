// The rich widget: the trace table's controls, and the talk with the kernel.
import { answerApplyButtons, showButtons } from "./apply.js";
import { detail } from "./detail.js";
import { copyText, counted, download, element, whenLaidOut } from "./dom.js";
import { Grid } from "./grid.js";
import { HeatMap } from "./heatmap.js";
import { THIS_CELL, choices, filtered, folded, grouped, sorted, toCsv, unpack } from "./trace.js";

const FOLD_ABOVE = 12;
const KINDS = ["made", "view", "saved", "written", "gap", "backward", "needed", "blamed"];

class TraceTable {
  sort = { column: "Step", descending: false };
  collapsed = new Set();
  group = false;
  selected = null;

  constructor(trace) {
    const [tensor, source] = trace.opensOnSuspect ? [0, ""] : ["", THIS_CELL];
    this.filter = { tensor, source, kind: "", text: "" };
    this.fold = filtered(trace, this.filter).length > FOLD_ABOVE;
    this.grid = new Grid({
      sort: (column) => {
        this.sort = { column, descending: column === this.sort.column && !this.sort.descending };
        this.refresh();
      },
      select: (row) => this.select(row),
      toggle: ({ source }) => {
        if (!this.collapsed.delete(source)) this.collapsed.add(source);
        this.refresh({ keepScroll: true });
      },
    });
    this.menus = element("span", { class: "ipi-menus" });
    this.count = element("span", { class: "ipi-count ipi-muted", role: "status" });
    this.notice = element("div", { class: "ipi-notice" });
    this.detail = element("div", { class: "ipi-detail" });
    this.node = element(
      "div",
      { class: "ipi-trace" },
      element("div", { class: "ipi-bar" }, element("b", {}, "Trace"), this.menus, this.searchBox()),
      this.grid.node,
      element(
        "div",
        { class: "ipi-bar" },
        this.checkbox("Fold repeats", "fold"),
        this.checkbox("Group by cell", "group"),
        this.count,
        this.button("Export CSV", () => download("trace.csv", "text/csv", toCsv(this.matching))),
        this.button("Copy report", (event) => this.copyReport(event.target)),
      ),
      this.notice,
      this.detail,
    );
  }

  /** Shows a trace, or a larger part of it, and keeps the user's choices. */
  load(trace) {
    this.trace = trace;
    const { events, total, notice } = trace;
    const plain = (names) => names.map((name) => [name, name]);
    this.menus.replaceChildren(
      this.menu("Tensor", "tensor", [
        ...trace.suspects.map(({ label }, number) => [label, number]),
        ["All tensors", ""],
        ...plain(choices(events, (event) => event.tensor)),
      ]),
      this.menu("Cell", "source", [
        ["All cells", ""],
        ["This cell's run", THIS_CELL],
        ...plain(choices(events, (event) => event.site.source)),
      ]),
      this.menu("Event", "kind", [["All events", ""], ["conflicts", "conflict"], ...plain(KINDS)]),
    );
    const partial =
      events.length < total &&
      `${events.length.toLocaleString("en")} of ${counted(total, "event")} are here. ` +
        "The rest come from the kernel when it is idle, if it still holds them.";
    this.notice.textContent = [partial, notice].filter(Boolean).join(" ");
    this.refresh();
    whenLaidOut(this.grid.scroller, () => this.selected || this.showConflict());
  }

  /** Brings the last marked row into view, and as many as fit of those before it. */
  showConflict() {
    this.grid.scrollTo(Math.max(this.grid.rows.findLastIndex((row) => row.conflict), 0));
  }

  refresh({ keepScroll = false } = {}) {
    this.matching = filtered(this.trace, this.filter);
    const { column, descending } = this.sort;
    const listed = sorted(this.fold ? folded(this.matching) : this.matching, column, descending);
    const rows = this.group ? grouped(listed, this.collapsed) : listed;
    const index = this.selected ? rows.findIndex((row) => sameRow(row, this.selected)) : -1;
    this.grid.show(rows, index, this.sort);
    this.select(rows[index]);
    if (!keepScroll) this.grid.scrollTo(Math.max(index, 0));
    const events = `${this.matching.length.toLocaleString("en")} of ${counted(this.trace.total, "event")}`;
    const isFolded = listed.length < this.matching.length;
    this.count.textContent = isFolded ? `${events}, in ${counted(listed.length, "row")}` : events;
  }

  select(row) {
    this.selected = row;
    this.detail.dataset.event = row?.event ?? "";
    this.detail.replaceChildren(...(row?.site ? detail(this.trace, row) : []));
  }

  menu(label, name, options) {
    const onchange = ({ target }) => this.setFilter(name, options[target.selectedIndex][1]);
    const items = options.map(([text, value]) =>
      element("option", { selected: value === this.filter[name] }, text),
    );
    return element("select", { "aria-label": label, onchange }, items);
  }

  searchBox() {
    const oninput = ({ target }) => this.setFilter("text", target.value);
    return element("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput });
  }

  setFilter(name, value) {
    this.filter[name] = value;
    this.refresh();
  }

  checkbox(label, name) {
    const onchange = ({ target }) => {
      this[name] = target.checked;
      this.refresh();
    };
    const box = element("input", { type: "checkbox", checked: this[name], onchange });
    return element("label", {}, box, label);
  }

  button(label, onclick) {
    return element("button", { type: "button", onclick }, label);
  }

  async copyReport(button) {
    const copied = await copyText(this.trace.markdown, this.node);
    button.textContent = copied ? "Copied" : "Copy failed";
    setTimeout(() => (button.textContent = "Copy report"), 1500);
  }
}

/** Rows are made anew by each fold and load, so they are compared by content. */
function sameRow(a, b) {
  if (a.heading || b.heading) return a.heading?.source === b.heading?.source;
  return ["step", "event", "operation", "storage"].every((name) => a[name] === b[name]);
}

/** The table alone, or folded under its name where the report has nothing for it to show. */
function tableNode(table, { total, isFolded }) {
  const summary = element("summary", {}, element("b", {}, "Trace"), ` ${counted(total, "event")}`);
  return isFolded ? element("details", {}, summary, table.node) : table.node;
}

export default () => {
  let whole;
  let arrived = false;
  return {
    initialize({ model }) {
      whole = new Promise((resolve) =>
        model.on("msg:custom", (message, buffers) => {
          if (message.type !== "trace") return;
          arrived = true;
          if (buffers?.length) resolve(unpack(buffers[0]));
        }),
      );
      return answerApplyButtons(model);
    },
    async render({ model, el }) {
      showButtons(model);
      // On a page that is being loaded, the report may enter the document after its widget.
      new IntersectionObserver(() => showButtons(model), { rootMargin: "100%" }).observe(el);
      const bytes = Uint8Array.from(atob(model.get("preview")), (byte) => byte.charCodeAt(0));
      const preview = await unpack(bytes);
      const map = preview.picture && new HeatMap(preview.picture.isOpen);
      const table = preview.total ? new TraceTable(preview) : null;
      if (!map && !table) return undefined;
      // The report has a few rows of its own, for where this table does not load.
      const standIn = `.ipi-report[data-report="${model.get("report_id")}"] .ipi-no-widget`;
      const parts = element(
        "div",
        // Without the last attribute, JupyterLab takes keys pressed here as notebook commands.
        { class: "ipi-widget tex2jax_ignore mathjax_ignore", "data-lm-suppress-shortcuts": "true" },
        map?.node,
        table && tableNode(table, preview),
      );
      el.append(parts, element("style", {}, `${standIn} { display: none }`));
      const load = (trace) => {
        map?.load(trace.picture);
        table?.load(trace);
      };
      load(preview);
      whole.then(load);
      if (!model.get("complete") && !arrived) model.send({ type: "trace" });
      return () => table?.grid.observer.disconnect();
    },
  };
};
