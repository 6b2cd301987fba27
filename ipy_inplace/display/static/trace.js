// The trace as data: unpacking, filtering, folding, sorting, grouping and CSV. No DOM here.

const NO_SITE = { label: "", source: "(no line)", parts: ["", "", ""], code: "", stack: [] };
export const THIS_CELL = Symbol();
const collator = new Intl.Collator("en", { numeric: true });

/** Reads what `payload.py` packed. */
export async function unpack(bytes) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const { columns, frames, sites: stacks, ...rest } = await new Response(stream).json();
  const sites = stacks.map(([own, ...stack]) => ({
    ...frames[own],
    code: frames[own].parts.join(""),
    stack: stack.map((number) => frames[number]),
  }));
  const events = columns.step.map((step, n) => ({
    step,
    event: columns.event[n],
    operation: columns.operation[n],
    siteNumber: columns.site[n],
    site: sites[columns.site[n]] ?? NO_SITE,
    tensor: columns.tensor[n] ?? "",
    storage: columns.storage[n],
    before: columns.version_before[n],
    after: columns.version_after[n],
    conflict: columns.conflict[n],
    isEarlier: columns.is_earlier[n],
  }));
  return { ...rest, events };
}

export function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (groups.has(name)) groups.get(name).push(item);
    else groups.set(name, [item]);
  }
  return groups;
}

/** The commonest values of `key`, in natural order. */
export function choices(events, key, most = 200) {
  return [...groupBy(events, key)]
    .filter(([name]) => name)
    .sort((a, b) => b[1].length - a[1].length)
    .slice(0, most)
    .map(([name]) => name)
    .sort(collator.compare);
}

/** `tensor` is a suspect's number, or a name, which stands for every storage that went by it. */
export function filtered({ events, suspects }, { tensor, source, kind, text }) {
  const storages = new Set(typeof tensor === "number" ? suspects[tensor].storages : []);
  for (const event of tensor === "" ? [] : events) {
    if (event.tensor === tensor && event.storage !== null) storages.add(event.storage);
  }
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const hasWords = (event) => {
    const { site, operation, tensor } = event;
    event.searched ??= `${site.label} ${event.event} ${operation} ${tensor} ${site.code}`.toLowerCase();
    return words.every((word) => event.searched.includes(word));
  };
  return events.filter(
    (event) =>
      (tensor === "" || event.tensor === tensor || storages.has(event.storage)) &&
      (source === "" || (source === THIS_CELL ? !event.isEarlier : event.site.source === source)) &&
      (kind === "" || (kind === "conflict" ? event.conflict : event.event === kind)) &&
      (words.length === 0 || hasWords(event)),
  );
}

/** One row for all the events of one line, operation and tensor name. Marked ones fold apart. */
export function folded(events) {
  const key = ({ siteNumber, event, conflict, operation, tensor }) =>
    `${siteNumber} ${event} ${conflict} ${operation} ${tensor}`;
  return [...groupBy(events, key).values()].map((repeats) =>
    repeats.length === 1 ? repeats[0] : { ...repeats[0], repeats },
  );
}

export function versionText(row) {
  const first = row.before ?? row.after;
  const lastEvent = row.repeats?.at(-1) ?? row;
  const last = lastEvent.after ?? lastEvent.before;
  if (first === null || last === null || first === last) return String(first ?? last ?? "");
  if (row.event === "needed") return `${last}, not ${first}`;
  return `${first} ${(row.after ?? first) === first ? "…" : "→"} ${last}`;
}

export const SORT_KEYS = {
  Step: (row) => row.step,
  "Cell:line": (row) => row.site.label,
  Event: (row) => row.event,
  Operation: (row) => row.operation,
  Tensor: (row) => row.tensor,
  Version: (row) => row.after ?? row.before ?? -1,
  Code: (row) => row.site.code,
};

export function sorted(rows, column, descending) {
  // Collating is slow and values repeat, so each distinct value is ranked once.
  const groups = groupBy(rows, SORT_KEYS[column]);
  const order = [...groups.keys()].sort((a, b) =>
    typeof a === "number" ? a - b : collator.compare(a, b),
  );
  const result = order.flatMap((value) => groups.get(value));
  return descending ? result.reverse() : result;
}

/** The rows under one heading per cell or file, less those of the `collapsed` ones. */
export function grouped(rows, collapsed) {
  const groups = [...groupBy(rows, (row) => row.site.source)];
  groups.sort((a, b) => collator.compare(a[0], b[0]));
  return groups.flatMap(([source, members]) => {
    const heading = { source, open: !collapsed.has(source), saves: 0, writes: 0, conflicts: 0 };
    for (const event of members.flatMap((row) => row.repeats ?? row)) {
      heading.saves += event.event === "saved";
      heading.writes += event.event === "written";
      heading.conflicts += event.conflict;
    }
    return [{ heading }, ...(heading.open ? members : [])];
  });
}

export function toCsv(events) {
  const field = (value) => {
    if (typeof value !== "string") return value ?? "";
    // A spreadsheet would run text that starts like a formula.
    const text = /^\s*[=+\-@]|^[\t\r]/.test(value) ? `'${value}` : value;
    return `"${text.replaceAll('"', '""')}"`;
  };
  const lines = events.map(({ step, site, event, operation, tensor, before, after }) =>
    [step, site.cell, site.line, event, operation, tensor, before, after, site.code, site.file]
      .map(field)
      .join(","),
  );
  const header = "step,cell,line,event,operation,tensor,version_before,version_after,code,file";
  // Without the byte order mark, Excel misreads non-Latin names.
  return `\ufeff${[header, ...lines].join("\r\n")}\r\n`;
}
