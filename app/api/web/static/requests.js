// Running and recent requests: where each one's time went, and why its prompt missed the cache.

import { byId, el, meter, patch } from "./dom.js";
import { clock, count, duration, joined, percent } from "./format.js";

const PHASES = { prepare: "Preparing", load: "Loading", queue: "Queued", prefill: "Prefilling", decode: "Decoding" };
const OUTCOMES = { success: "Done", cancelled: "Cancelled", error: "Failed" };
const MISSES = {
  new: () => "a new conversation",
  changed: ({ position, message }) =>
    `changed at token ${count(position)}, ${message === null ? "outside the messages" : `in message ${message}`}`,
  evicted: () => "evicted by other requests",
  unloaded: () => "lost when the model was unloaded",
  no_checkpoint: () => "no checkpoint to resume from",
};
// The server keeps only an error's code, since its message may quote the request.
const ERRORS = {
  context_length_exceeded: "The prompt did not fit into the context.",
  model_not_found: "No model has the name that it gave.",
  model_not_allowed: "Its key may not use the model.",
  model_load_failed: "The model could not be loaded.",
  worker_failed: "The model's worker failed.",
  overloaded: "A queue, or its key's share, was full.",
  insufficient_quota: "Its key had used its tokens for the day.",
  unavailable: "The model or the server was not available.",
  unsupported_parameter: "It had a parameter that is not supported.",
  invalid_json: "Its body was not valid JSON.",
  limit_exceeded: "It exceeded one of the server's limits.",
  request_too_large: "It was too large.",
  upload_timeout: "Its body stopped arriving.",
};

function failure({ error, status }) {
  if (ERRORS[error]) return ERRORS[error];
  if (status === 404) return "What it asked for does not exist.";
  const isInvalid = error === "invalid_request" || (status >= 400 && status < 500);
  return isInvalid ? "It was not valid. Its reply says why." : "The server failed. Its log says why.";
}

function tokens({ prompt_tokens, cached_tokens, generated_tokens }) {
  return joined(
    prompt_tokens && `${count(prompt_tokens)} in (${count(cached_tokens)} cached)`,
    generated_tokens && `${count(generated_tokens)} out`,
  );
}

function time(request) {
  const spent = Object.keys(PHASES).map((kind) => ({ kind, ms: request[`${kind}_ms`] }));
  const notable = spent.filter(({ ms }) => ms > request.total_ms / 50);
  const legend = notable.map(({ kind, ms }) => el("span", { class: kind }, `${kind} ${duration(ms)}`));
  const bar = meter(notable.map(({ kind, ms }) => ({ kind, share: ms / request.total_ms })));
  return el("div", { class: "time" }, bar, el("p", { class: "legend muted" }, ...legend));
}

function row(request) {
  const { model, path, key, created, outcome, phase, progress, cache_miss: miss } = request;
  const why = outcome === "error" ? failure(request) : miss ? `Cache miss: ${MISSES[miss.cause](miss)}` : "";
  const sender = joined(clock(created), key !== "anonymous" && key, path);
  return el(
    "li",
    { class: "request" },
    el("div", {}, el("p", { class: "name" }, model ?? "No model"), el("p", { class: "muted" }, sender)),
    el("span", { class: `state ${outcome}` }, (PHASES[phase] ?? OUTCOMES[outcome]) + percent(progress)),
    el("div", {}, el("p", {}, tokens(request)), el("p", { class: "muted" }, why)),
    time(request),
  );
}

/** Takes null if this key may list none. Running requests come first. */
export function showRequests(requests) {
  byId("requests-section").hidden = !requests;
  const sorted = (requests ?? []).toSorted((a, b) => Boolean(b.phase) - Boolean(a.phase));
  patch(byId("requests"), sorted.map(row));
}
