import { button, el } from "./dom.js";

/** Has Enter send a field's form. Shift+Enter still adds a line. */
export function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) event.target.form.requestSubmit();
}

/** A user's turn. `onEdit` is given its new text, and only the last turn shows the button. */
export class Question {
  #text = el("p", {});
  #edit = button("Edit", () => this.edit(this.record.text), { class: "quiet last-only" });
  #editor = null;
  #onEdit;

  constructor(record, onEdit) {
    this.record = record;
    this.#onEdit = onEdit;
    this.#text.append(record.text);
    const pictures = record.images.map((src) => el("img", { src, alt: "Your image" }));
    const note = record.lostImages ? [el("p", { class: "muted" }, "Its images were too large to keep.")] : [];
    const bubble = el("div", { class: "bubble" }, ...pictures, ...note, this.#text);
    const tools = el("div", { class: "tools" }, this.#edit);
    this.node = el("article", { class: "turn user", "aria-label": "You" }, bubble, tools);
  }

  get message() {
    const { text, images } = this.record;
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  }

  /** What its editor holds, or undefined if that is closed. */
  get editedText() {
    return this.#editor?.elements[0].value;
  }

  edit(text) {
    const field = el("textarea", { "aria-label": "Edited text" }, text);
    const cancel = button("Cancel", () => this.closeEditor().focus());
    const actions = el("div", { class: "actions" }, cancel, el("button", { class: "primary" }, "Resend"));
    this.#editor = el("form", {}, field, actions);
    this.#editor.onsubmit = (event) => {
      event.preventDefault();
      if (field.value.trim() || this.record.images.length) this.#onEdit(field.value.trim());
    };
    field.onkeydown = (event) => (event.key === "Escape" ? cancel.click() : sendOnEnter(event));
    this.#text.replaceWith(this.#editor);
    this.#edit.hidden = true;
    field.focus();
    field.selectionStart = text.length;
  }

  /** Returns the button that opens it again. */
  closeEditor() {
    this.#editor?.replaceWith(this.#text);
    this.#editor = null;
    this.#edit.hidden = false;
    return this.#edit;
  }
}
