// Requests to the server. An error without a `status` means that no answer came.

import { currentKey } from "./key.js";

const PATIENCE_MS = 30_000;

async function send(path, body, signal, headers = {}) {
  const key = currentKey();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      ...headers,
      ...(key && { authorization: `Bearer ${key}` }),
      ...(body && { "content-type": "application/json" }),
    },
    body: body && JSON.stringify(body),
    signal,
  }).catch(explain("The server cannot be reached."));
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw refusal(problem?.error ?? { message: `The server answered with status ${response.status}.` }, response.status);
}

const refusal = ({ message, code }, status) => Object.assign(new Error(message), { code, status });

export const wasStopped = (error) => error?.name === "AbortError";

const explain = (message) => (error) => {
  throw wasStopped(error) ? error : new Error(message);
};

const lost = explain("The connection to the server was lost.");

export const get = (path, patience = PATIENCE_MS) => post(path, undefined, AbortSignal.timeout(patience));

export const post = async (path, body, signal) => (await send(path, body, signal)).json().catch(lost);

/** Yields the chunks of a stream of server-sent events. `onHeaders` is given the response's. */
export async function* stream(path, body, signal, headers, onHeaders) {
  const response = await send(path, { ...body, stream: true }, signal, headers);
  onHeaders?.(response.headers);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error, response.status);
      yield chunk;
    }
  }
}
