// The choice of model. One that may turn out not to chat is listed apart, and last.

import { byId, el, patch, setNotice } from "./dom.js";
import { look, onStatus, onViewerChange } from "./status.js";

const picker = byId("model");
// The choice outlasts a list that lacks it, and no other model ever takes its place unasked.
let wanted = "";
let offered = [];

export const chosenModel = () => picker.value;
export const wantedModel = () => wanted;

export function wantModel(id) {
  wanted = id;
}

export async function isBlind(id) {
  const models = await look("page/chat-models").catch(() => []);
  return models.some((model) => model.id === id && model.vision === false);
}

const option = ({ id }) => el("option", { value: id }, id);

function show(models) {
  offered = models;
  const certain = models.filter((model) => model.is_certain);
  const unsure = models.filter((model) => !model.is_certain);
  const ready = certain.filter((model) => model.state === "ready");
  const chosen = wanted || ([...ready, ...certain, ...unsure][0]?.id ?? "");
  const isGone = !models.some((model) => model.id === chosen);
  const options = certain.map(option);
  if (unsure.length) options.push(el("optgroup", { label: "May not be chat models" }, ...unsure.map(option)));
  if (isGone) options.push(el("option", { value: "", disabled: "" }, chosen ? "Choose a model" : "No model can chat"));
  patch(picker, options);
  const value = isGone ? "" : chosen;
  if (picker.value !== value || picker.selectedIndex < 0) picker.value = value;
  if (!byId("chat").hidden) wanted = chosen;
  setNotice(byId("model-notice"), isGone && chosen ? `${chosen} is no longer available. Choose another model.` : null);
}

async function refresh() {
  if (byId("chat").hidden && picker.value) return;
  const models = await look("page/chat-models").catch(() => null);
  if (models) show(models);
}

picker.onchange = () => {
  wantModel(picker.value);
  show(offered);
};
onViewerChange(() => picker.replaceChildren(el("option", { value: "" }, "Looking for models…")));
onStatus((status) => status && refresh());
