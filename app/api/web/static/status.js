// Polls the server once a second. Only this file decides that it is down, or that a key is needed.

import { get } from "./api.js";
import { byId, setNotice, sleep } from "./dom.js";
import { clock } from "./format.js";
import { currentKey, demandKey, onKeyEntered } from "./key.js";

const POLL_MS = 1000;
// Each refusal is a line in the server's log.
const REFUSED_POLL_MS = 5000;
const SILENCE_MS = 4000;

const banner = byId("banner");
const listeners = [];
const forgetters = [];
// Notices that tell of the server as it is now, each with `{shownAt, updatedAt, outlastsOutage}`.
const passing = new Map();
// Who the server takes this page for, or null if that is unknown.
let viewer = null;
let wake = () => {};
let followed = "";
let answeredAt = null;

export const isCurrent = () => banner.hidden;

/** Calls `listener` with each status, or with null if none came. A slow listener skips some. */
export function onStatus(listener) {
  let busy = false;
  listeners.push(async (status) => {
    if (!status) return listener(null);
    if (busy) return;
    busy = true;
    try {
      await listener(status);
    } finally {
      busy = false;
    }
  });
}

/** Has each status carry this request, as `followed`. */
export function follow(requestId) {
  followed = requestId;
}

/** Calls `forget` when the key or its rights change, so that nothing stays from the earlier ones. */
export const onViewerChange = (forget) => forgetters.push(forget);

/** Gets more than the status has. An answer that an outage or another key has overtaken is an error. */
export async function look(path) {
  const asker = viewer;
  const answer = await get(path);
  if (asker !== viewer || !isCurrent()) throw new Error("The answer is out of date.");
  return answer;
}

/** Shows an action's outcome, or nothing. It goes at the server's next outage, restart or update. */
export function showForNow(notice, message, { outlastsOutage = false } = {}) {
  setNotice(notice, message);
  if (message) passing.set(notice, { shownAt: performance.now(), outlastsOutage });
  else passing.delete(notice);
}

function dropOldNotices(status, askedAt) {
  for (const [notice, shown] of passing) {
    if (askedAt < shown.shownAt) continue;
    shown.updatedAt ??= status.updated_at;
    if (shown.updatedAt !== status.updated_at || !(isCurrent() || shown.outlastsOutage)) showForNow(notice, null);
  }
}

function setViewer(next) {
  if (next === viewer) return;
  if (viewer) for (const notice of passing.keys()) showForNow(notice, null);
  viewer = next;
  for (const forget of forgetters) forget();
}

function announce(status, problem) {
  setNotice(banner, problem);
  document.body.classList.toggle("stale", !status);
  for (const listener of listeners) listener(status);
}

/** Resolves to the time that should pass between this poll and the next. */
async function poll() {
  const [key, askedAt] = [currentKey(), performance.now()];
  const status = await get(`page/status?follow=${followed}`, SILENCE_MS).catch((error) => error);
  if (key !== currentKey()) return 0;
  if (!(status instanceof Error)) {
    answeredAt = Date.now() / 1000;
    setViewer(`${status.key} ${status.may_administer}`);
    dropOldNotices(status, askedAt);
    demandKey(null);
    announce(status, null);
  } else if (status.status === 401) {
    const reason = key ? "The server refused that key." : "This server needs a key.";
    setViewer(null);
    demandKey(reason);
    announce(null, `${reason} Enter one under “API key”.`);
    return REFUSED_POLL_MS;
  } else {
    const old = answeredAt ? ` What you see is from ${clock(answeredAt)}.` : "";
    announce(null, `The server is down or not answering.${old} This page will reconnect by itself.`);
  }
  return POLL_MS;
}

export async function watchServer() {
  for (;;) {
    const began = performance.now();
    const woken = new Promise((resolve) => (wake = resolve));
    const period = document.hidden ? POLL_MS : await poll();
    await Promise.race([woken, sleep(began + period - performance.now())]);
  }
}

onKeyEntered(() => {
  setViewer(null);
  wake();
});
