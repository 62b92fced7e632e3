import { askForKey, currentKey } from "./key.js";

async function send(path, body, signal) {
  const key = currentKey();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      ...(key && { authorization: `Bearer ${key}` }),
      ...(body && { "content-type": "application/json" }),
    },
    body: body && JSON.stringify(body),
    signal,
  }).catch(explain);
  if (response.ok) return response;
  if (response.status === 401) {
    const reason = key ? "The server refused that key. Enter another." : "This server needs a key.";
    if (key !== currentKey() || (await askForKey(reason))) return send(path, body, signal);
  }
  const problem = await response.json().catch(() => null);
  const message = problem?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

function explain(error) {
  throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
}

export const call = async (path, body) => (await send(path, body)).json();

/** Yields the chunks of a stream of server-sent events. */
export async function* stream(path, body, signal) {
  const response = await send(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(explain);
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
