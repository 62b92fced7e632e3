// The list of models. Rows are updated in place, so that polling never steals the keyboard's focus.

import { call } from "./api.js";
import { byId, el, setNotice, setText } from "./dom.js";
import { bytes, compact, count, sum } from "./format.js";

const rows = new Map();
const STATES = {
  unloaded: "Unloaded",
  downloading: "Downloading",
  loading: "Loading",
  ready: "Ready",
  failed: "Failed",
};
const TASKS = { generate: "Text", embed: "Embeddings", rerank: "Reranking" };

function describe(model) {
  if (!model.task) return "Not loaded yet";
  return [
    model.vision ? "Text and images" : TASKS[model.task],
    `${model.architecture} ${compact(model.parameters)}`,
    model.quantization,
    `${count(model.context)} context`,
    model.devices.join(" + "),
    model.pinned && "pinned",
  ].filter(Boolean).join(" · ");
}

function figures(model) {
  if (model.state !== "ready") return ["–", model.waiting ? `0 / ${model.waiting}` : "–", "–"];
  return [
    bytes(sum(model.memory, (use) => use.bytes)),
    `${model.running} / ${model.waiting}`,
    model.task === "generate" ? `${Math.round((100 * model.used_cells) / model.cache_tokens)}%` : "–",
  ];
}

class Row {
  #model = null;
  #pending = null;
  #refusal = null;
  #facts = el("p", { class: "muted" });
  #state = el("span", {});
  #values = [el("dd", {}), el("dd", {}), el("dd", {})];
  #button = el("button", { type: "button" });
  #progress = el("progress", {});
  #notice = el("p", { class: "notice", role: "status" });

  constructor(id) {
    const terms = ["Memory", "Running / waiting", "Cache"].map((term, index) =>
      el("div", {}, el("dt", { class: "muted" }, term), this.#values[index]),
    );
    const name = el("div", {}, el("h3", {}, id), this.#facts);
    const cells = [name, this.#state, el("dl", {}, ...terms), this.#button, this.#progress, this.#notice];
    this.node = el("li", { class: "model" }, ...cells);
    this.#progress.ariaLabel = `Progress of ${id}`;
    this.#button.onclick = () => this.#toggle();
  }

  get #action() {
    return this.#pending ?? (["unloaded", "failed"].includes(this.#model.state) ? "Load" : "Unload");
  }

  update(model) {
    if (model.state !== this.#model?.state && model.state !== "failed") this.#refusal = null;
    this.#model = model;
    const busy = ["downloading", "loading"].includes(model.state);
    const percent = busy && model.progress ? ` ${Math.floor(100 * model.progress)}%` : "";
    setText(this.#facts, describe(model));
    setText(this.#state, STATES[model.state] + percent);
    this.#state.className = `state ${model.state}`;
    figures(model).forEach((figure, index) => setText(this.#values[index], figure));
    this.#progress.hidden = !busy;
    if (model.progress) this.#progress.value = model.progress;
    else this.#progress.removeAttribute("value");
    setText(this.#button, this.#action);
    this.#button.ariaLabel = `${this.#action} ${model.id}`;
    this.#button.ariaDisabled = this.#pending !== null;
    setNotice(this.#notice, this.#refusal ?? model.error ?? model.warnings.join(" "));
    this.#notice.classList.toggle("warning", !(this.#refusal ?? model.error));
  }

  async #toggle() {
    if (this.#pending) return;
    this.#pending = this.#action;
    this.#refusal = null;
    this.update(this.#model);
    try {
      this.#model = await call(`admin/models/${this.#pending.toLowerCase()}`, { model: this.#model.id });
    } catch (error) {
      this.#refusal = error.message;
    }
    this.#pending = null;
    this.update(this.#model);
  }
}

export function showModels(models) {
  const ids = models.map((model) => model.id);
  if (ids.join("\n") !== [...rows.keys()].join("\n")) {
    rows.clear();
    for (const id of ids) rows.set(id, new Row(id));
    byId("models").replaceChildren(...[...rows.values()].map((row) => row.node));
  }
  for (const model of models) rows.get(model.id).update(model);
  const ready = models.filter((model) => model.state === "ready").length;
  setText(byId("models-summary"), `${ready} of ${models.length} loaded`);
}
