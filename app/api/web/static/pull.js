// Pulls one model at a time, and deletes downloads. The server cancels a pull when its connection closes.

import { post, stream, wasStopped } from "./api.js";
import { button, byId, el, patch, setNotice, setProgress, setText } from "./dom.js";
import { bytes, duration, percent } from "./format.js";
import { onStatus, showForNow } from "./status.js";

const source = byId("pull-source");
let running = null;

/** Says how the latest pull, delete or reload went, in place of the one before. */
export function report(success, problem, options) {
  showForNow(byId("report"), success);
  showForNow(byId("manage-notice"), problem, options);
}

function describe({ model, status, completed, total, wait_seconds }) {
  if (status === "converting") return `Converting ${model}…`;
  if (status === "waiting") return `The Hub asks for a wait of ${duration(1000 * wait_seconds)}. The pull then goes on.`;
  return total ? `Downloading${percent(completed / total)} of ${bytes(total)}` : `Looking up ${model}…`;
}

function setRunning(controller) {
  running = controller;
  source.readOnly = Boolean(controller);
  byId("pull-progress").hidden = !controller;
  setProgress(byId("pull-progress"), null);
  setNotice(byId("pull-status"), null);
  setText(byId("pull-button"), controller ? "Cancel" : "Pull");
}

async function pull(model) {
  setRunning(new AbortController());
  report();
  try {
    for await (const step of stream("admin/models/pull", { model }, running.signal)) {
      if (step.status === "success") report(`Pulled ${step.model}.`);
      setNotice(byId("pull-status"), describe(step));
      setProgress(byId("pull-progress"), step.status === "downloading" && step.completed / step.total);
    }
    source.value = "";
  } catch (error) {
    const again = "Pull it again to resume.";
    if (wasStopped(error)) report(`Cancelled. ${again}`);
    else if (error.status) report(null, error.message);
    else report(null, `The pull of ${model} was interrupted, as its connection failed. ${again}`, { outlastsOutage: true });
  }
  setRunning(null);
}

async function remove(model, unfinished) {
  const what = unfinished ? `the unfinished download of ${model}` : model;
  if (!confirm(`Delete ${what} from the server's disk?`)) return;
  report();
  setNotice(byId("report"), `Deleting ${what}, as soon as nothing uses it…`);
  try {
    const { deleted } = await post("admin/models/delete", { model, unfinished });
    report(deleted.length ? `Deleted ${what}.` : `Removed ${what}, but kept its files, which another model or server uses.`);
  } catch (error) {
    report(null, error.message);
  }
}

function row(model, state, isUnfinished) {
  const label = { "aria-label": `Delete ${isUnfinished ? "the unfinished " : ""}${model}` };
  const action = button("Delete", () => remove(model, isUnfinished), label);
  return el("li", { class: "download" }, el("p", { class: "name" }, model), el("p", { class: "muted" }, state), action);
}

export function showDownloads({ pulled, unfinished }) {
  const interrupted = ([model, size]) => row(model, `Its download was interrupted after ${bytes(size)}.`, true);
  const rows = [...pulled.map((model) => row(model, "Pulled", false)), ...Object.entries(unfinished).map(interrupted)];
  patch(byId("downloads"), rows);
}

byId("pull").onsubmit = (event) => {
  event.preventDefault();
  if (!running) pull(source.value.trim());
};
byId("pull-button").onclick = () => (running ? running.abort() : source.form.requestSubmit());
addEventListener("beforeunload", (event) => running && event.preventDefault());

onStatus((status) => {
  if (!status) return;
  byId("pull").hidden = byId("downloads").hidden = Boolean(status.why_no_pulls);
  setNotice(byId("pull-disabled"), status.why_no_pulls);
});
