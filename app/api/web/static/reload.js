// Reloads the configuration, and shows what the last reload left undone, whoever asked for it.

import { post } from "./api.js";
import { byId, setNotice } from "./dom.js";
import { showFailure } from "./status.js";

const trigger = byId("reload");
const report = byId("reload-report");

export function showReloadStatus({ error, needs_restart }) {
  const waiting = needs_restart.length && `These take effect only after a restart: ${needs_restart.join(", ")}.`;
  setNotice(byId("reload-error"), error);
  setNotice(byId("reload-restart"), waiting || null);
  if (error) setNotice(report, null);
}

function describe({ models }) {
  const changes = Object.entries(models).filter(([, ids]) => ids.length);
  const listed = changes.map(([verb, ids]) => `${verb} ${ids.join(", ")}`).join("; ");
  return listed ? `Reloaded: ${listed}.` : "Reloaded. No model changed.";
}

trigger.onclick = async () => {
  if (trigger.ariaDisabled === "true") return;
  trigger.ariaDisabled = true;
  setNotice(report, null);
  showFailure(byId("reload-notice"), null);
  try {
    const reloaded = await post("admin/reload", {});
    showReloadStatus(reloaded);
    setNotice(report, describe(reloaded));
  } catch (error) {
    if (error.status === 400) setNotice(byId("reload-error"), error.message);
    else showFailure(byId("reload-notice"), error);
  }
  trigger.ariaDisabled = false;
};
