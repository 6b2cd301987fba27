// Answers a report's Apply buttons: the kernel changes the live code, and this the notebook's cells.
import { copyText, element } from "./dom.js";

const PATIENCE_MS = 3000;

/** The notebook's cells, where the front end lets a widget reach them. That is not promised. */
function editor(model) {
  const notebook = model.widget_manager?.context?.model;
  const cells = notebook?.cells?.[Symbol.iterator] ? [...notebook.cells] : [];
  const isUsable = cells[0]?.sharedModel?.setSource && notebook.sharedModel?.insertCell;
  return isUsable ? { cells, shared: notebook.sharedModel } : null;
}

/** Returns "edited" or "added", or nothing if the text has found no place. */
async function place({ cellId, after, original, text }, notebook) {
  const cell = notebook?.cells.find(({ id }) => id === cellId)?.sharedModel;
  // The user may have typed since the kernel was asked.
  if (cell && [original, text].includes(cell.getSource())) {
    if (cell.getSource() !== text) cell.setSource(text);
    return "edited";
  }
  if (notebook && original === undefined) {
    const index = notebook.cells.findIndex(({ id }) => id === after) + 1 || notebook.cells.length;
    if (notebook.cells[index]?.sharedModel.getSource() !== text) {
      notebook.shared.insertCell(index, { cell_type: "code", source: text, metadata: {} });
    }
    return "added";
  }
  try {
    await globalThis.google.colab.notebook.addCell(text, "code");
    return "added";
  } catch {
    return null;
  }
}

function sentence(parts) {
  return parts.map(([text, isCode]) => (isCode ? element("code", {}, text) : text));
}

async function handOver(reply, model, outcome) {
  const notebook = editor(model);
  const ways = [];
  for (const item of reply.texts) ways.push(await place(item, notebook));
  const unplaced = reply.texts.filter((_, index) => !ways[index]);
  // The clipboard holds one text.
  const isCopied = unplaced.length === 1 && (await copyText(unplaced[0].text, outcome));
  const said = reply.texts.map((item, n) => ` ${item.said[ways[n] ?? (isCopied ? "copied" : "shown")]}`);
  outcome.replaceChildren(
    element("div", {}, sentence(reply.said), said),
    ...(isCopied ? [] : unplaced.map(({ text }) => element("pre", {}, text))),
    element("div", { class: "ipi-next" }, sentence(reply.next)),
  );
}

async function copy(text, button, outcome) {
  const isCopied = await copyText(text, outcome);
  outcome.replaceChildren(...(isCopied ? [] : [element("pre", {}, text)]));
  if (isCopied) {
    button.dataset.label ??= button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = button.dataset.label), 1500);
  }
}

/** The report's HTML is saved as it was made, so what its buttons show comes from the kernel. */
export function showButtons(model, isLive = true) {
  const { applied, is_latest: isLatest } = model.get("buttons");
  const own = `.ipi-apply[data-report="${model.get("report_id")}"]`;
  for (const button of document.querySelectorAll(own)) {
    const isApplied = Number(button.dataset.number) === applied;
    button.textContent = isApplied ? "Undo" : button.dataset.label;
    button.disabled = isLive && !isApplied && (applied > 0 || !isLatest);
    button.toggleAttribute("data-undo", isApplied);
    button.toggleAttribute("data-live", isLive);
    button.closest(".ipi-fix").toggleAttribute("data-applied", isApplied);
  }
}

/** Returns the function that ends it. */
export function answerApplyButtons(model) {
  const waiting = new Map();
  const kernel = model.widget_manager?.kernel;
  let isGone = false;
  const onStatus = (_, status) => {
    if (isGone || !/restarting|dead/.test(status)) return;
    isGone = true;
    showButtons(model, false);
  };
  model.on("change:buttons", () => showButtons(model));
  kernel?.statusChanged?.connect(onStatus);

  const onClick = (event) => {
    const button = event.detail;
    if (button.dataset.report !== model.get("report_id") || isGone || kernel?.isDisposed) return;
    const outcome = button.closest(".ipi-fix").querySelector(".ipi-outcome");
    const cells = editor(model)?.cells.filter(({ type }) => type === "code") ?? [];
    const screen = cells.map((cell) => [cell.id, cell.executionCount, cell.sharedModel.getSource()]);
    const id = Math.random().toString(36);
    const undo = "undo" in button.dataset;
    try {
      const asked = "edit" in button.dataset ? { copy: Number(button.dataset.edit) } : { undo, screen };
      model.send({ type: "button", id, number: Number(button.dataset.number), ...asked });
    } catch {
      return;
    }
    event.preventDefault();
    button.disabled = true;
    const timer = setTimeout(() => (outcome.textContent = model.get("unanswered")), PATIENCE_MS);
    waiting.set(id, { button, outcome, timer });
  };

  model.on("msg:custom", async (reply) => {
    // Another window on the same kernel gets the reply too.
    if (!waiting.has(reply.id)) return;
    const { button, outcome, timer } = waiting.get(reply.id);
    waiting.delete(reply.id);
    clearTimeout(timer);
    await ("copy" in reply ? copy(reply.copy, button, outcome) : handOver(reply, model, outcome));
    button.disabled = false;
    showButtons(model);
  });
  document.addEventListener("ipi-apply", onClick);
  return () => {
    document.removeEventListener("ipi-apply", onClick);
    kernel?.statusChanged?.disconnect(onStatus);
  };
}
