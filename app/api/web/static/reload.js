// Reloads the configuration, and shows what the last reload left undone, whoever asked for it.

import { post } from "./api.js";
import { byId, setNotice } from "./dom.js";
import { report } from "./pull.js";
import { look } from "./status.js";

const trigger = byId("reload");
let reloads = 0;

export function showReloadStatus({ error, needs_restart }) {
  const waiting = needs_restart.length && `These take effect only after a restart: ${needs_restart.join(", ")}.`;
  if (error && error !== byId("reload-error").textContent) report();
  setNotice(byId("reload-error"), error);
  setNotice(byId("reload-restart"), waiting || null);
}

/** A reading that a reload has overtaken would bring back the error that the reload ended. */
export async function readReloadStatus() {
  const before = reloads;
  const status = await look("admin/reload");
  if (before === reloads) showReloadStatus(status);
}

function describe({ models, keys, settings }) {
  const changes = [
    ...Object.entries(models),
    ...Object.entries(keys).map(([verb, names]) => [`${verb} the key${names.length > 1 ? "s" : ""}`, names]),
    ["changed", settings],
  ];
  const listed = changes.filter(([, names]) => names.length).map(([what, names]) => `${what} ${names.join(", ")}`);
  return listed.length ? `Reloaded: ${listed.join("; ")}.` : "Reloaded. No model, key or live setting changed.";
}

trigger.onclick = async () => {
  if (trigger.ariaDisabled === "true") return;
  trigger.ariaDisabled = true;
  report();
  try {
    const reloaded = await post("admin/reload", {});
    showReloadStatus(reloaded);
    report(describe(reloaded));
  } catch (error) {
    if (error.status === 400) setNotice(byId("reload-error"), error.message);
    else report(null, error.message);
  }
  reloads++;
  trigger.ariaDisabled = false;
};
