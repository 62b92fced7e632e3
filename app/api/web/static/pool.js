// The Pool view. A key that may not administer sees only the models' states and its own requests.

import "./pull.js";
import { get } from "./api.js";
import { Chart, level, rate } from "./chart.js";
import { showDevices } from "./devices.js";
import { byId, setNotice } from "./dom.js";
import { currentKey } from "./key.js";
import { markModelsOld, showModels } from "./models.js";
import { showReloadStatus } from "./reload.js";
import { showRequests } from "./requests.js";
import { isCurrent, onStatus, showFailure } from "./status.js";

const charts = [
  new Chart("Prefill", [{ measure: rate("prefilled_tokens"), unit: "tokens/s", colour: "blue" }]),
  new Chart("Decode", [{ measure: rate("generated_tokens"), unit: "tokens/s", colour: "accent" }]),
  new Chart("Queue", [
    { measure: level("running"), unit: "running", colour: "green" },
    { measure: level("waiting"), unit: "waiting", colour: "amber" },
  ]),
];

function rights({ key }) {
  const unknown = currentKey() ? "The server does not know the key that you entered. " : "";
  const can = key ? `The key “${key}” can chat and see its own requests.` : `${unknown}You can chat without a key.`;
  return `${can} To see activity and memory, or to manage models, enter the admin key.`;
}

function showAccess(status) {
  setNotice(byId("access"), status.may_administer ? null : rights(status));
  for (const part of document.querySelectorAll(".admin")) part.hidden = !status.may_administer;
  if (!status.may_administer) showModels(status.models, false);
  showRequests(status.requests);
}

/** The models are read behind the chat too, so that the charts have its history. */
async function showAdmin() {
  const { data: models } = await get("admin/models");
  if (!isCurrent() || !byId("access").hidden) return;
  showModels(models, true);
  for (const chart of charts) chart.add(models);
  if (byId("pool").hidden) return;
  const [devices, reload] = await Promise.all([get("admin/devices"), get("admin/reload")]);
  showDevices(devices, models);
  showReloadStatus(reload);
}

byId("charts").append(...charts.map((chart) => chart.node));

onStatus((status) => {
  if (status) return showAccess(status);
  markModelsOld();
  for (const chart of charts) chart.add(null);
});

onStatus(async (status) => {
  const error = status?.may_administer && (await showAdmin().catch((error) => error));
  // The banner already tells of an outage.
  showFailure(byId("pool-notice"), error?.status ? error : null);
});
