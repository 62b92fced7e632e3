// The API key lives in sessionStorage, so it goes when the tab closes.

import { byId } from "./dom.js";

const STORED = "corral-key";
const dialog = byId("key-dialog");
const field = byId("key");

export const currentKey = () => sessionStorage.getItem(STORED) ?? "";

export function askForKey(reason) {
  if (dialog.open) return;
  byId("key-reason").textContent = `${reason} It is kept until this tab closes.`;
  field.value = currentKey();
  dialog.showModal();
  field.select();
}

export const keyEntered = () =>
  new Promise((resolve) => dialog.addEventListener("submit", resolve, { once: true }));

dialog.onsubmit = () => sessionStorage.setItem(STORED, field.value.trim());
byId("key-cancel").onclick = () => dialog.close();
byId("key-open").onclick = () => askForKey("The key is sent only to this server.");
