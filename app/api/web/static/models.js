// The list of models. Rows are updated in place, so that polling never steals the keyboard's focus.

import { post, wasStopped } from "./api.js";
import { button, byId, el, patch, setNotice, setProgress, setText } from "./dom.js";
import { bytes, compact, count, joined, percent, sum } from "./format.js";
import { showForNow } from "./status.js";

const rows = new Map();
const STATES = {
  unloaded: "Unloaded",
  downloading: "Downloading",
  loading: "Loading",
  ready: "Ready",
  failed: "Failed",
  unknown: "Unknown",
};
const TASKS = { generate: "Text", embed: "Embeddings", rerank: "Reranking" };
export const OBSTACLES = {
  hub: "Waiting, because the Hub has asked for a pause in the download…",
  turn: "Waiting for another model to finish loading…",
  room: "Waiting for another model to finish its work and make room…",
};

const isBusy = (model) => ["downloading", "loading"].includes(model.state);
const plain = (sentence) => sentence.replace(/`(.*?)`/g, "“$1”");

function describe(model) {
  if (!model.architecture) return TASKS[model.task] ?? "Not loaded yet";
  return joined(
    model.vision ? "Text and images" : TASKS[model.task],
    model.parameters ? `${model.architecture} ${compact(model.parameters)}` : model.architecture,
    model.quantization,
    model.context && `${count(model.context)} context`,
    model.pinned && "pinned",
  );
}

function figures(model) {
  if (!model.memory?.length) return ["–", model.waiting ? `0 / ${model.waiting}` : "–", "–"];
  const hasCache = model.task === "generate";
  return [
    bytes(sum(model.memory, (use) => use.bytes)),
    `${model.running} / ${model.waiting}`,
    hasCache ? `${Math.round((100 * model.used_cells) / model.cache_tokens)}%` : "–",
  ];
}

function placement({ gpu_layers, layers, devices, cpu_moe_layers }) {
  if (!gpu_layers) return "On the CPU.";
  const moved = cpu_moe_layers < 0 ? "all" : cpu_moe_layers;
  const experts = moved ? `, with the experts of ${moved} on the CPU` : "";
  return `${gpu_layers} of ${layers} layers on ${devices.join(" + ")}${experts}.`;
}

class Row {
  #model = null;
  #mayManage = false;
  // The action that the server has yet to answer: `{name, controller}`.
  #pending = null;
  #facts = el("p", { class: "muted" });
  #state = el("span", {});
  #values = [el("dd", {}), el("dd", {}), el("dd", {})];
  #figures = el("dl", { class: "figures" });
  #button = button("", () => this.#toggle(), {});
  #where = el("summary", {});
  #reasons = el("dl", {});
  #placement = el("details", { class: "muted" }, this.#where, this.#reasons);
  #progress = el("progress", {});
  #obstacle = el("p", { class: "notice info" });
  #notice = el("p", { class: "notice", role: "status" });
  #refusal = el("p", { class: "notice", role: "status", hidden: "" });

  constructor(id) {
    ["Memory", "Running / waiting", "Cache"].forEach((term, index) =>
      this.#figures.append(el("div", {}, el("dt", { class: "muted" }, term), this.#values[index])),
    );
    const line = [el("div", {}, el("h3", {}, id), this.#facts), this.#state, this.#figures, this.#button];
    const below = [this.#placement, this.#progress, this.#obstacle, this.#notice, this.#refusal];
    this.node = el("li", { class: "model" }, ...line, ...below);
    this.#progress.ariaLabel = `Progress of ${id}`;
  }

  update(model, mayManage = this.#mayManage) {
    // An outage keeps the refusal, which it may be the cause of.
    if (![this.#model?.state, "unknown"].includes(model.state)) showForNow(this.#refusal, null);
    // The load goes on without its request, which would hold one of the browser's six connections.
    if (this.#pending?.name === "Load" && isBusy(model)) this.#pending.controller.abort();
    this.#model = model;
    this.#mayManage = mayManage;
    this.#draw();
  }

  markOld() {
    this.update({ ...this.#model, state: "unknown", error: null, waits_for: null });
  }

  get #action() {
    return this.#pending?.name ?? (["unloaded", "failed"].includes(this.#model.state) ? "Load" : "Unload");
  }

  #draw() {
    const model = this.#model;
    const state = this.#pending?.name === "Unload" && model.state === "ready" ? "Unloading" : STATES[model.state];
    setText(this.#facts, describe(model));
    const obstacle = isBusy(model) && OBSTACLES[model.waits_for];
    setText(this.#state, obstacle ? "Waiting" : state + (isBusy(model) ? percent(model.progress) : ""));
    setNotice(this.#obstacle, obstacle || null);
    this.#state.className = `state ${model.state}`;
    figures(model).forEach((figure, index) => setText(this.#values[index], figure));
    this.#figures.hidden = !this.#mayManage;
    this.#progress.hidden = !isBusy(model);
    setProgress(this.#progress, model.progress);
    setText(this.#button, this.#action);
    this.#button.hidden = !this.#mayManage || model.state === "unknown";
    this.#button.ariaLabel = `${this.#action} ${model.id}`;
    this.#button.ariaDisabled = this.#pending !== null;
    setNotice(this.#notice, model.error ?? model.warnings?.join(" "));
    this.#notice.classList.toggle("warning", !model.error);
    if (model.error === this.#refusal.textContent) showForNow(this.#refusal, null);
    this.#drawPlacement(model);
  }

  #drawPlacement(model) {
    this.#placement.hidden = !model.pid;
    if (!model.pid) return;
    const { layers = "", ...others } = model.reasons;
    setText(this.#where, `${placement(model)} ${plain(layers)}`);
    const terms = Object.entries(others).map(([choice, why]) => [el("dt", {}, choice), el("dd", {}, plain(why))]);
    patch(this.#reasons, terms.flat());
  }

  async #toggle() {
    if (this.#pending) return;
    const { name, controller } = (this.#pending = { name: this.#action, controller: new AbortController() });
    showForNow(this.#refusal, null);
    this.#draw();
    try {
      this.#model = await post(`admin/models/${name.toLowerCase()}`, { model: this.#model.id }, controller.signal);
    } catch (error) {
      if (!wasStopped(error)) showForNow(this.#refusal, error.message);
    }
    this.#pending = null;
    this.#draw();
  }
}

export function showModels(models, mayManage) {
  const ids = models.map((model) => model.id);
  if (ids.join("\n") !== [...rows.keys()].join("\n")) {
    const old = new Map(rows);
    rows.clear();
    for (const id of ids) rows.set(id, old.get(id) ?? new Row(id));
    byId("models").replaceChildren(...[...rows.values()].map((row) => row.node));
  }
  for (const model of models) rows.get(model.id).update(model, mayManage);
  const ready = models.filter((model) => model.state === "ready").length;
  setText(byId("models-summary"), models.length ? `${ready} of ${models.length} loaded` : "");
}

export function markModelsOld() {
  for (const row of rows.values()) row.markOld();
  setText(byId("models-summary"), "");
}
