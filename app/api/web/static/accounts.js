// Batches with their progress, and each key's tokens. A part that is empty is hidden.

import { post } from "./api.js";
import { button, byId, el, meter, patch } from "./dom.js";
import { count, joined } from "./format.js";
import { showForNow } from "./status.js";

const STATUSES = {
  validating: "Waiting",
  in_progress: "Running",
  cancelling: "Cancelling",
  completed: "Done",
  cancelled: "Cancelled",
  expired: "Expired",
  failed: "Failed",
};
const COLUMNS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"];

async function cancel(id) {
  if (!confirm(`Cancel ${id}? It keeps its results, but cannot be resumed.`)) return;
  const error = await post(`v1/batches/${id}/cancel`, {}).then(() => null, (error) => error);
  showForNow(byId("batches-notice"), error?.message);
}

function batchRow({ id, key, models, status, counts: { total, completed, failed }, created, problem }) {
  const mayCancel = ["validating", "in_progress"].includes(status);
  const state = mayCancel && problem ? "Paused" : STATUSES[status];
  const day = new Date(1000 * created).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
  const sender = joined(day, key !== "anonymous" && key, models.join(", "));
  const lines = joined(`${count(completed)} of ${count(total)} answered`, failed && `${count(failed)} in the error file`);
  const bar = meter([{ kind: "answered", share: completed / total }, { kind: "unanswered", share: failed / total }]);
  return el(
    "li",
    { class: "batch" },
    el("div", {}, el("p", { class: "name" }, id), el("p", { class: "muted" }, sender)),
    el("span", { class: `state ${state.toLowerCase()}` }, state),
    el("div", {}, el("p", {}, lines), bar, el("p", { class: "muted" }, problem ?? "")),
    mayCancel ? button("Cancel", () => cancel(id), { "aria-label": `Cancel ${id}` }) : "",
  );
}

const usageRow = (row) =>
  el("tr", {}, el("th", { scope: "row" }, row.key), ...COLUMNS.map((name) => el("td", {}, count(row[name]))));

export function showAccounts({ batches, usage }) {
  byId("batches-section").hidden = !batches.length;
  byId("usage-section").hidden = !usage.length;
  patch(byId("batches"), batches.map(batchRow));
  patch(byId("usage"), usage.map(usageRow));
}
