// The handler of a button that needs the kernel. The report's widget answers it, if it is alive.
const click = new CustomEvent("ipi-apply", { detail: this, cancelable: true });
if (document.dispatchEvent(click)) {
  this.closest(".ipi-fix").querySelector(".ipi-outcome").textContent = this.dataset.gone;
}
