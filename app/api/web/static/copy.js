import { button, el, setText, sleep } from "./dom.js";

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers have no clipboard API on plain HTTP, except from localhost.
  const focused = document.activeElement;
  const field = document.body.appendChild(el("textarea", { class: "offscreen" }, text));
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus();
  if (!copied) throw new Error("The browser refused.");
}

/** A button that copies what `text()` gives at that moment. */
export function copyButton(label, text) {
  const node = button("Copy", press, { class: "quiet", "aria-label": label });
  async function press() {
    setText(node, await copy(text()).then(() => "Copied", () => "Not copied"));
    await sleep(1500);
    setText(node, "Copy");
  }
  return node;
}
