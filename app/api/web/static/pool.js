import { call } from "./api.js";
import { Chart } from "./chart.js";
import { showDevices } from "./devices.js";
import { byId, setNotice } from "./dom.js";
import { keyChanged } from "./key.js";
import { showModels } from "./models.js";

const POLL_MS = 1000;

const charts = [
  new Chart("Prefill", [{ field: "prefill_tokens_per_second", unit: "tokens/s", colour: "blue" }]),
  new Chart("Decode", [{ field: "decode_tokens_per_second", unit: "tokens/s", colour: "accent" }]),
  new Chart("Queue", [
    { field: "running", unit: "running", colour: "green" },
    { field: "waiting", unit: "waiting", colour: "amber" },
  ]),
];

async function refresh() {
  const { data: models } = await call("admin/models");
  showModels(models);
  for (const chart of charts) chart.add(models);
  if (!byId("pool").hidden) showDevices((await call("admin/devices")).data, models);
}

/** Polls behind the chat too, so that the charts have its history; but not in a hidden tab. */
export async function watchPool() {
  byId("charts").append(...charts.map((chart) => chart.node));
  for (;;) {
    try {
      if (!document.hidden) await refresh();
      setNotice(byId("pool-notice"), null);
    } catch (error) {
      setNotice(byId("pool-notice"), error.message);
      // Asking again with the same key would only fill the server's log with refusals.
      if ([401, 403].includes(error.status)) await keyChanged();
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
