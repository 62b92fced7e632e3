// The API key lives in sessionStorage, so it goes when the tab closes.

import { byId } from "./dom.js";

const STORED = "corral-key";
const dialog = byId("key-dialog");
const field = byId("key");
let answer = null;

export const currentKey = () => sessionStorage.getItem(STORED) ?? "";

/** Resolves to whether a key was entered. Requests that are refused together share one dialog. */
export function askForKey(reason) {
  answer ??= new Promise((resolve) => {
    byId("key-reason").textContent = `${reason} It is kept until this tab closes.`;
    field.value = currentKey();
    dialog.returnValue = "";
    dialog.onclose = () => {
      answer = null;
      const saved = dialog.returnValue === "save";
      if (saved) {
        sessionStorage.setItem(STORED, field.value.trim());
        dialog.dispatchEvent(new Event("saved"));
      }
      resolve(saved);
    };
    dialog.showModal();
    field.select();
  });
  return answer;
}

export const keyChanged = () =>
  new Promise((resolve) => dialog.addEventListener("saved", resolve, { once: true }));

byId("key-cancel").onclick = () => dialog.close();
