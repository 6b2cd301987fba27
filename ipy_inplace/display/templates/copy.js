// The body of the Copy button's handler. The clipboard API is absent on plain HTTP.
const label = (this.dataset.label ??= this.textContent);
const say = (text) => {
  this.textContent = text;
  setTimeout(() => (this.textContent = label), 1500);
};
const copyBySelection = () => {
  const area = this.parentNode.appendChild(document.createElement("textarea"));
  area.value = this.dataset.text;
  area.select();
  say(document.execCommand("copy") ? "Copied" : "Copy failed");
  area.remove();
};
(navigator.clipboard?.writeText?.(this.dataset.text) ?? Promise.reject()).then(
  () => say("Copied"),
  copyBySelection,
);
