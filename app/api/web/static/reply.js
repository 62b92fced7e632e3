import { el, patch, setText } from "./dom.js";
import { count, duration } from "./format.js";
import { renderMarkdown } from "./markdown.js";

/** An assistant's turn, built up from the chunks of a chat completion. */
export class Reply {
  content = "";
  reasoning = "";
  #sent = performance.now();
  #firstToken = null;
  #timings = null;
  #finishReason = null;
  #thought = el("p", {});
  #fold = el("details", { hidden: "" }, el("summary", {}, "Reasoning"), this.#thought);
  #answer = el("div", { class: "answer" });
  #footer = el("footer", { class: "muted" }, "Waiting for the model…");

  constructor(model) {
    // While it is busy, a screen reader waits, and then reads the reply once.
    const attributes = { class: "turn assistant", "aria-busy": true };
    this.node = el("article", attributes, el("h2", {}, model), this.#fold, this.#answer, this.#footer);
  }

  add(chunk) {
    const [choice] = chunk.choices;
    this.content += choice?.delta.content ?? "";
    this.reasoning += choice?.delta.reasoning_content ?? "";
    this.#finishReason ??= choice?.finish_reason;
    this.#timings = chunk.timings ?? this.#timings;
    if (this.content || this.reasoning) this.#firstToken ??= performance.now() - this.#sent;
  }

  draw() {
    this.#fold.hidden = !this.reasoning;
    setText(this.#thought, this.reasoning.trim());
    patch(this.#answer, renderMarkdown(this.content));
    if (this.#firstToken !== null) setText(this.#footer, this.content ? "Writing…" : "Thinking…");
  }

  finish(error) {
    this.draw();
    const stopped = error?.name === "AbortError";
    if (error && !stopped) this.#footer.before(el("p", { class: "notice" }, error.message));
    const facts = [stopped && "Stopped", ...this.#facts()].filter(Boolean);
    this.#footer.replaceChildren(...facts.map((fact) => el("span", {}, fact)));
    this.node.ariaBusy = false;
  }

  #facts() {
    if (!this.#timings) return [];
    const { predicted_n, predicted_per_second, prompt_n, cache_n } = this.#timings;
    return [
      this.#finishReason === "length" && "Cut off at the token limit",
      `${count(predicted_n)} tokens`,
      predicted_per_second && `${count(predicted_per_second)} tokens/s`,
      this.#firstToken && `first token in ${duration(this.#firstToken)}`,
      `prompt ${count(prompt_n + cache_n)} (${count(cache_n)} cached)`,
    ];
  }
}
