// Polls the server once a second. Only this file decides that it is down, or that a key is needed.

import { get } from "./api.js";
import { byId, setNotice, sleep } from "./dom.js";
import { clock } from "./format.js";
import { askForKey, currentKey, keyEntered } from "./key.js";

const POLL_MS = 1000;
const SILENCE_MS = 4000;

const banner = byId("banner");
const listeners = [];
// Notices of failed actions, each with its error.
const failures = new Map();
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

/** Shows why an action failed, or nothing. If an outage was the cause, the notice ends with it. */
export function showFailure(notice, error) {
  setNotice(notice, error?.message);
  if (error) failures.set(notice, error);
  else failures.delete(notice);
}

function announce(status, problem) {
  for (const [notice, error] of status ? failures : []) {
    if (!isCurrent() || !error.status) showFailure(notice, null);
  }
  setNotice(banner, problem);
  document.body.classList.toggle("stale", !status);
  for (const listener of listeners) listener(status);
}

async function poll() {
  const key = currentKey();
  const status = await get(`page/status?follow=${followed}`, SILENCE_MS).catch((error) => error);
  if (key !== currentKey()) return;
  if (!(status instanceof Error)) {
    answeredAt = Date.now() / 1000;
    announce(status, null);
  } else if (status.status === 401) {
    const reason = key ? "The server refused that key." : "This server needs a key.";
    announce(null, `${reason} Enter one under “API key”.`);
    askForKey(reason);
    // Asking again with the same key would only fill the server's log with refusals.
    await keyEntered();
  } else {
    const old = answeredAt ? ` What you see is from ${clock(answeredAt)}.` : "";
    announce(null, `The server is down or not answering.${old} This page will reconnect by itself.`);
  }
}

export async function watchServer() {
  for (;;) {
    const pause = sleep(POLL_MS);
    if (!document.hidden) await poll();
    await pause;
  }
}
