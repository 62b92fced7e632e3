// The chat's settings form.

import { byId } from "./dom.js";

const form = byId("settings");

export const settingValues = () => Object.fromEntries(new FormData(form));

export function restoreSettings(values) {
  for (const field of form.elements) field.value = values[field.name] ?? "";
}

/** Opens the form at its first mistake, if it has one. */
export function checkSettings() {
  if (form.checkValidity()) return true;
  form.showPopover();
  return form.reportValidity();
}

export function withSettings(messages) {
  const { system, enable_thinking, ...numbers } = settingValues();
  const chosen = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(chosen.map(([name, value]) => [name, Number(value)])),
    ...(enable_thinking && { enable_thinking: enable_thinking === "true" }),
  };
}
