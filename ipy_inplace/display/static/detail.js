// What a selected row shows: its place on the timeline, its source in context, and its stack.
import { SYMBOLS, element, markedCode } from "./dom.js";
import { versionText } from "./trace.js";

const CONTEXT_LINES = 3;
const TIMELINE_MARKS = 30;

export function detail(trace, row) {
  const { site } = row;
  const section = (label, content) => content && [element("b", {}, label), content];
  return [
    section("Versions", timeline(trace, row)),
    section("Source", site.label && source(trace, site)),
    section("Stack", site.stack.length > 0 && stack(site.stack)),
  ]
    .filter(Boolean)
    .flat();
}

function timeline(trace, row) {
  const selected = new Set(row.repeats ?? [row]);
  const anchor = row.repeats?.at(-1) ?? row;
  if (anchor.storage === null) return null;
  const events = trace.events.filter((event) => event.storage === anchor.storage);
  const centred = events.indexOf(anchor) - TIMELINE_MARKS / 2;
  const start = Math.max(Math.min(centred, events.length - TIMELINE_MARKS), 0);
  const more = (count) =>
    count > 0 && element("span", { class: "ipi-muted" }, `${count.toLocaleString("en")} more`);
  const marks = events.slice(start, start + TIMELINE_MARKS).map((event) =>
    element(
      "span",
      {
        class: "ipi-mark",
        title: `Step ${event.step}: ${event.event} ${event.site.label}, version ${versionText(event)}`,
        "data-event": event.event,
        "aria-current": selected.has(event),
      },
      element("span", { class: "ipi-symbol" }, SYMBOLS[event.event] ?? "·"),
      element("small", {}, String(event.after ?? event.before ?? "")),
    ),
  );
  const after = events.length - start - marks.length;
  return element("div", { class: "ipi-timeline" }, more(start), marks, more(after));
}

function source(trace, site) {
  const lines = trace.sources[site.cell === null ? site.file : site.source] ?? {};
  const context = (first) =>
    Array.from({ length: CONTEXT_LINES }, (_, n) => first + n)
      .filter((number) => number in lines)
      .map((number) => sourceLine(number, [lines[number], "", ""]));
  // The site's own lines come without their indentation.
  const indent = (lines[site.line] ?? "").slice(0, site.indent);
  const parts = site.parts.map((part) => part.replaceAll("\n", `\n${indent}`));
  parts[0] = indent + parts[0];
  return element(
    "div",
    { class: "ipi-source" },
    context(site.line - CONTEXT_LINES),
    sourceLine(site.line, parts, true),
    context(site.line + site.lineCount),
  );
}

function sourceLine(number, parts, current = false) {
  const gutter = element("span", { class: "ipi-muted" }, String(number));
  return element("div", { "aria-current": current }, gutter, markedCode(parts));
}

function stack(frames) {
  const items = frames.map((frame) => {
    const href = frame.link;
    const note = [frame.function, frame.library && "library"].filter(Boolean).join(", ");
    return element(
      "div",
      {},
      element(href ? "a" : "span", { href, title: frame.file }, frame.label),
      markedCode(frame.parts),
      element("span", { class: "ipi-muted" }, note),
    );
  });
  return element("div", { class: "ipi-stack" }, items);
}
