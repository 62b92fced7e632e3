// The choice of model. One that may turn out not to chat is listed apart, and last.

import { get } from "./api.js";
import { byId, el, patch } from "./dom.js";
import { onStatus } from "./status.js";

const picker = byId("model");
// The user's choice outlasts a list that lacks it for a while.
let wanted = "";

export const chosenModel = () => picker.value;
export const wantedModel = () => wanted;

export function wantModel(id) {
  wanted = id;
}

const option = ({ id }) => el("option", { value: id }, id);

function show(models) {
  const certain = models.filter((model) => model.is_certain);
  const unsure = models.filter((model) => !model.is_certain);
  const ready = certain.filter((model) => model.state === "ready");
  const choices = [wanted, picker.value, ...[...ready, ...certain, ...unsure].map(({ id }) => id)];
  const options = certain.map(option);
  if (unsure.length) options.push(el("optgroup", { label: "May not be chat models" }, ...unsure.map(option)));
  patch(picker, models.length ? options : [el("option", { value: "" }, "No model can chat")]);
  const chosen = choices.find((id) => models.some((model) => model.id === id)) ?? "";
  if (picker.value !== chosen) picker.value = chosen;
}

async function refresh() {
  if (byId("chat").hidden && picker.value) return;
  const models = await get("page/chat-models").catch(() => null);
  if (models) show(models);
}

picker.onchange = () => wantModel(picker.value);
onStatus((status) => status && refresh());
