// Small DOM helpers. Text is only ever appended as text nodes, so it cannot become markup.

export const SYMBOLS = { saved: "●", written: "■", gap: "□", needed: "✕", backward: "◀", blamed: "▲" };

/** Attributes whose names start with "on" are listeners; false and null ones are left out. */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export function markedCode([before, within, after]) {
  return element("code", {}, before, within ? element("mark", {}, within) : null, after);
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Calls `action` once the node has a size. Until then it cannot be scrolled. */
export function whenLaidOut(node, action) {
  const observer = new ResizeObserver(() => {
    if (!node.clientHeight) return;
    observer.disconnect();
    action();
  });
  observer.observe(node);
}

/** Resolves to whether it worked. The clipboard API is absent on plain HTTP. */
export async function copyText(text, parent) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const area = parent.appendChild(element("textarea", {}, text));
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    return copied;
  }
}

export function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
