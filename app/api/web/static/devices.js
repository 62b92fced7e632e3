// Each device's memory: what the pool's models hold, by kind, and what everything else does.

import { byId, el, meter, patch, setNotice } from "./dom.js";
import { bytes, sum } from "./format.js";

const KINDS = { weights: "Weights", kv_cache: "KV cache", compute: "Compute" };

function card(device, uses) {
  const shares = Object.entries(KINDS).map(([kind, label]) => ({
    kind,
    label,
    size: sum(uses, (use) => (use.device === device.name && use.kind === kind ? use.bytes : 0)),
  }));
  const ours = sum(shares, (share) => share.size);
  // Mapped weights count as free to the system, so the rest can come out below zero.
  const other = Math.max(device.total_bytes - device.free_bytes - ours, 0);
  shares.push({ kind: "other", label: "Other", size: other });

  const legend = shares.map(({ kind, label, size }) => el("span", { class: kind }, `${label} ${bytes(size)}`));
  return el(
    "article",
    { class: "device card" },
    el(
      "header",
      {},
      el("h3", {}, device.name),
      el("span", { class: "muted" }, device.description),
      el("span", { class: "muted" }, `${bytes(ours + other)} of ${bytes(device.total_bytes)}`),
    ),
    meter(shares.map(({ kind, size }) => ({ kind, share: size / device.total_bytes }))),
    el("p", { class: "legend muted" }, ...legend),
  );
}

export function showDevices({ data: devices, warnings }, models) {
  setNotice(byId("devices-notice"), warnings.join(" "));
  const uses = models.flatMap((model) => model.memory);
  const withMemory = devices.filter((device) => device.total_bytes > 0);
  patch(byId("devices"), withMemory.map((device) => card(device, uses)));
}
