import { wasStopped } from "./api.js";
import { copyButton } from "./copy.js";
import { el, setNotice, setProgress, setText } from "./dom.js";
import { count, duration, percent } from "./format.js";
import { Markdown } from "./markdown.js";
import { OBSTACLES } from "./models.js";

export const CONTEXT_ADVICE = "Start a new chat, shorten the last message, or raise the model's “context” setting.";

/** Only a pass that has ended is counted, so within the first, the model's last speed gives a guess. */
function prefilling({ progress, prompt_tokens, cached_tokens, prefill_ms }, speed) {
  const guess = Math.min((speed * prefill_ms) / 1000 / (prompt_tokens - cached_tokens), 0.99);
  const done = progress ? percent(progress) : guess ? ` about${percent(guess)}` : "";
  return [`Prefilling ${count(prompt_tokens)} tokens, for ${duration(prefill_ms)} so far…${done}`, progress || guess];
}

/** Gives the words, and then the fraction for a progress bar, if there should be one. */
function waitingFor({ followed: request, models, prefill_speed }) {
  if (request?.phase === "queue") return ["Queued behind other requests…"];
  if (request?.phase === "prefill") return prefilling(request, prefill_speed);
  if (request?.phase !== "load") return ["Waiting for the model…"];
  const { state, waits_for, progress = null } = models.find(({ id }) => id === request.model) ?? {};
  if (waits_for) return [OBSTACLES[waits_for], progress];
  if (state === "downloading") return [`Downloading the model…${percent(progress)}`, progress];
  return [progress ? `Loading the model…${percent(progress)}` : "Waiting for the model to load…", progress];
}

/** An assistant's turn, built up from the chunks of a chat completion or from its saved `record`. */
export class Reply {
  #sent = performance.now();
  #firstToken = null;
  #thought = new Text();
  #fold = el("details", { hidden: "" }, el("summary", {}, "Reasoning"), el("p", {}, this.#thought));
  #answer = new Markdown();
  #warning = el("p", { class: "notice warning", hidden: "" });
  #notice = el("p", { class: "notice", hidden: "" });
  #progress = el("progress", { "aria-label": "Progress of the model", hidden: "" });
  #footer = el("footer", { class: "muted" }, "Waiting for the model…");
  tools = el("div", { class: "tools" });

  constructor({ model, content = "", reasoning = "", facts = ["Stopped"], problem = null, warnings = [] }) {
    // Until the reply ends, its record describes it as a reload would leave it.
    this.record = { model, content: "", reasoning: "", facts, problem, warnings: [] };
    const parts = [this.#fold, this.#answer.node, this.#warning, this.#notice, this.#progress, this.#footer, this.tools];
    // While it is busy, a screen reader waits, and then reads the reply once.
    this.node = el("article", { class: "turn assistant", "aria-busy": true }, el("h2", {}, model), ...parts);
    this.#write(content, reasoning);
    for (const warning of warnings) this.warn(warning);
  }

  /** Says that the model was not given all that is on screen. */
  warn(warning) {
    this.record.warnings = [...new Set([...this.record.warnings, warning])];
    setNotice(this.#warning, this.record.warnings.join(" "));
  }

  get isEmpty() {
    return !this.record.content && !this.record.reasoning;
  }

  /** Says what the reply is waiting for, given the server's status or null. */
  showStatus(status) {
    let [words, fraction] = status ? waitingFor(status) : ["Waiting for the server…"];
    if (status && !this.isEmpty) {
      words = status.followed?.phase === "load" ? "Paused, until the model is loaded again…" : this.#activity;
    }
    this.#progress.hidden = fraction === undefined || !this.isEmpty;
    setProgress(this.#progress, fraction);
    setText(this.#footer, words);
  }

  add({ choices: [choice], timings, profile }) {
    this.#write(choice?.delta.content ?? "", choice?.delta.reasoning_content ?? "");
    if (timings) this.#conclude(timings, profile.stop_reasons[0]);
    if (this.isEmpty) return;
    this.#firstToken ??= performance.now() - this.#sent;
    this.#progress.hidden = true;
    setText(this.#footer, this.#activity);
  }

  finish(error) {
    const { record } = this;
    if (error && !wasStopped(error)) Object.assign(record, { facts: [], problem: error.message });
    this.#answer.finish();
    setNotice(this.#notice, record.problem);
    this.#progress.hidden = true;
    this.#footer.replaceChildren(...record.facts.map((fact) => el("span", {}, fact)));
    if (record.content) this.tools.prepend(copyButton("Copy reply", () => record.content));
    this.node.ariaBusy = false;
  }

  get #activity() {
    return this.record.content ? "Writing…" : "Thinking…";
  }

  #write(content, reasoning) {
    if (content) this.#answer.append(content);
    if (reasoning) this.#thought.appendData(this.record.reasoning ? reasoning : reasoning.trimStart());
    this.record.content += content;
    this.record.reasoning += reasoning;
    this.#fold.hidden = !this.record.reasoning;
  }

  #conclude({ predicted_n, predicted_per_second, prompt_n, cache_n }, stopReason) {
    const prompt = prompt_n + cache_n;
    if (stopReason === "context") {
      this.record.problem = `The context is full, at ${count(prompt + predicted_n)} tokens. ${CONTEXT_ADVICE}`;
    }
    this.record.facts = [
      stopReason === "token_limit" && "Cut off at “Max tokens”, which Settings can raise",
      stopReason === "time_limit" && "Cut off at the model's time limit",
      `${count(predicted_n)} tokens`,
      predicted_per_second && `${count(predicted_per_second)} tokens/s`,
      this.#firstToken && `first token in ${duration(this.#firstToken)}`,
      `prompt ${count(prompt)} (${count(cache_n)} cached)`,
    ].filter(Boolean);
  }
}
