// Pulls one model at a time. The server cancels a pull when its connection closes.

import { stream, wasStopped } from "./api.js";
import { byId, setNotice, setProgress, setText } from "./dom.js";
import { bytes, percent } from "./format.js";
import { onStatus, showFailure } from "./status.js";

const source = byId("pull-source");
const report = byId("pull-report");
let running = null;

function describe({ model, status, completed, total }) {
  if (status === "success") return `${model} is ready to load.`;
  if (status === "converting") return `Converting ${model}…`;
  return total ? `Downloading${percent(completed / total)} of ${bytes(total)}` : `Looking up ${model}…`;
}

function setRunning(controller) {
  running = controller;
  source.readOnly = Boolean(controller);
  byId("pull-progress").hidden = !controller;
  setProgress(byId("pull-progress"), null);
  setText(byId("pull-button"), controller ? "Cancel" : "Pull");
}

async function pull(model) {
  setRunning(new AbortController());
  showFailure(byId("pull-notice"), null);
  try {
    for await (const step of stream("admin/models/pull", { model }, running.signal)) {
      setNotice(report, describe(step));
      setProgress(byId("pull-progress"), step.status === "downloading" && step.completed / step.total);
    }
    source.value = "";
  } catch (error) {
    setNotice(report, wasStopped(error) ? "Cancelled. Pull it again to resume." : null);
    if (!wasStopped(error)) showFailure(byId("pull-notice"), error);
  }
  setRunning(null);
}

byId("pull").onsubmit = (event) => {
  event.preventDefault();
  if (!running) pull(source.value.trim());
};
byId("pull-button").onclick = () => (running ? running.abort() : source.form.requestSubmit());
addEventListener("beforeunload", (event) => running && event.preventDefault());

onStatus((status) => {
  if (!status) return;
  byId("pull").hidden = Boolean(status.why_no_pulls);
  setNotice(byId("pull-disabled"), status.why_no_pulls);
});
