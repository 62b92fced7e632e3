// The API key lives in sessionStorage, so it goes when the tab closes.

import { byId } from "./dom.js";

const STORED = "corral-key";
const dialog = byId("key-dialog");
const field = byId("key");
let isDemanded = false;

export const currentKey = () => sessionStorage.getItem(STORED) ?? "";

function open(reason) {
  if (dialog.open) return;
  byId("key-reason").textContent = `${reason} It is kept until this tab closes.`;
  field.value = currentKey();
  dialog.showModal();
  field.select();
}

/** Asks once, however often the server refuses. With null, it no longer does, and the question goes. */
export function demandKey(reason) {
  if (reason && !isDemanded) open(reason);
  if (!reason && isDemanded) dialog.close();
  isDemanded = Boolean(reason);
}

export const onKeyEntered = (listener) => dialog.addEventListener("submit", listener);

onKeyEntered(() => {
  sessionStorage.setItem(STORED, field.value.trim());
  isDemanded = false;
});
byId("key-cancel").onclick = () => dialog.close();
byId("key-open").onclick = () => open("The key is sent only to this server.");
