// The Pool view. A key that may not administer sees only the models' states and what is its own.

import { showAccounts } from "./accounts.js";
import { Chart, level, prefillRate, rate } from "./chart.js";
import { showDevices } from "./devices.js";
import { byId, setNotice } from "./dom.js";
import { currentKey } from "./key.js";
import { markModelsOld, showModels } from "./models.js";
import { showDownloads } from "./pull.js";
import { readReloadStatus, showReloadStatus } from "./reload.js";
import { showRequests } from "./requests.js";
import { look, onStatus, onViewerChange } from "./status.js";

const charts = [
  new Chart("Prefill", [{ measure: prefillRate, unit: "tokens/s", colour: "blue" }]),
  new Chart("Decode", [{ measure: rate("generated_tokens"), unit: "tokens/s", colour: "accent" }]),
  new Chart("Queue", [
    { measure: level("running"), unit: "running", colour: "green" },
    { measure: level("waiting"), unit: "waiting", colour: "amber" },
  ]),
];

function rights({ key }) {
  const unknown = currentKey() ? "The server does not know the key that you entered. " : "";
  const can = key ? `The key “${key}” can chat and see its own requests, batches and usage.` : `${unknown}You can chat without a key.`;
  return `${can} To see activity and memory, or to manage models, enter the admin key.`;
}

function showAccess(status) {
  setNotice(byId("access"), status.may_administer ? null : rights(status));
  for (const part of document.querySelectorAll(".admin")) part.hidden = !status.may_administer;
  if (!status.may_administer) showModels(status.models, false);
  showRequests(status.requests);
}

/** The models are read behind the chat too, so that the charts have its history. */
async function showActivity() {
  const { data: models } = await look("admin/models");
  showModels(models, true);
  for (const chart of charts) chart.add(models);
  if (!byId("pool").hidden) showDevices(await look("admin/devices"), models);
}

async function showManagement() {
  await readReloadStatus();
  showDownloads(await look("page/downloads"));
}

/** Runs `show` at each status that `isWanted`. Each part goes at its own pace, and fails alone. */
function keepShowing(show, notice, isWanted) {
  onStatus(async (status) => {
    const error = status && isWanted(status) && (await show().catch((error) => error));
    // The banner already tells of an outage.
    setNotice(byId(notice), error?.status ? error.message : null);
  });
}

byId("charts").append(...charts.map((chart) => chart.node));

onStatus((status) => {
  if (status) return showAccess(status);
  markModelsOld();
  for (const chart of charts) chart.add(null);
});

const isOpen = () => !byId("pool").hidden;
keepShowing(showActivity, "pool-notice", (status) => status.may_administer);
keepShowing(showManagement, "downloads-notice", (status) => status.may_administer && isOpen());
keepShowing(() => look("page/accounts").then(showAccounts), "accounts-notice", (status) => status.requests && isOpen());

onViewerChange(() => {
  for (const part of document.querySelectorAll(".admin, #access")) part.hidden = true;
  for (const chart of charts) chart.clear();
  showModels([], false);
  showRequests(null);
  showDevices({ data: [], warnings: [] }, []);
  showReloadStatus({ needs_restart: [] });
  showDownloads({ pulled: [], unfinished: {} });
  showAccounts({ batches: [], usage: [] });
});
