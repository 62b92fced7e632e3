const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const count = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export const compact = (value) => value.toLocaleString("en", { notation: "compact" });

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${count(ms / 1000)} s`);

export function bytes(value) {
  const power = Math.floor(Math.log2(Math.max(value, 1)) / 10);
  return `${count(value / 1024 ** power)} ${UNITS[power]}`;
}

export const sum = (items, pick) => items.reduce((total, item) => total + pick(item), 0);

export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString([], { hourCycle: "h23" });

/** With a space before it, or empty if it is unknown. */
export const percent = (fraction) => (fraction ? ` ${Math.floor(100 * fraction)}%` : "");

export const joined = (...facts) => facts.filter(Boolean).join(" · ");
