import { call, stream } from "./api.js";
import { attachImage, attachedImages, clearImages } from "./attachments.js";
import { byId, el, setNotice } from "./dom.js";
import { Reply } from "./reply.js";

const picker = byId("model");
const prompt = byId("prompt");
const settings = byId("settings");
const scroller = byId("scroller");
const turns = byId("turns");
const notice = byId("chat-notice");

let history = [];
let running = null;

export async function showChat() {
  try {
    const { data } = await call("v1/models");
    // A model that has never been loaded may not have a known task yet.
    const models = data.filter((model) => (model.task ?? "generate") === "generate");
    const chosen = picker.value || models.find((model) => model.state === "ready")?.id;
    picker.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
    setNotice(notice, models.length ? null : "This server has no model that generates text.");
  } catch (error) {
    setNotice(notice, error.message);
  }
}

function requestBody(messages) {
  const { system, enable_thinking, ...numbers } = Object.fromEntries(new FormData(settings));
  const chosen = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    model: picker.value,
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    stream: true,
    stream_options: { include_usage: true },
    ...Object.fromEntries(chosen.map(([name, value]) => [name, Number(value)])),
    ...(enable_thinking && { enable_thinking: enable_thinking === "true" }),
  };
}

function userMessage(text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

function userTurn(text, images) {
  const pictures = images.map((src) => el("img", { src, alt: "Your image" }));
  return el("article", { class: "turn user", "aria-label": "You" }, ...pictures, el("p", {}, text));
}

/** Keeps the end in view through a change, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  const [shown, gone] = controller ? ["stop", "send"] : ["send", "stop"];
  if (document.activeElement === byId(gone)) prompt.focus();
  byId(shown).hidden = false;
  byId(gone).hidden = true;
}

/** Streams into `reply`, drawing once a frame at most. Resolves to the error that ended it, if any. */
async function receive(reply, body, signal) {
  let frame = null;
  try {
    for await (const chunk of stream("v1/chat/completions", body, signal)) {
      reply.add(chunk);
      frame ??= requestAnimationFrame(() => {
        frame = null;
        following(() => reply.draw());
      });
    }
    return null;
  } catch (error) {
    return error;
  } finally {
    cancelAnimationFrame(frame);
  }
}

async function exchange(text, images) {
  // "New chat" swaps `history`, so that a reply which ends after it joins the old conversation.
  const conversation = history;
  const question = userMessage(text, images);
  const asked = userTurn(text, images);
  const reply = new Reply(picker.value);
  turns.append(asked, reply.node);
  scroller.scrollTop = scroller.scrollHeight;

  setRunning(new AbortController());
  const error = await receive(reply, requestBody([...conversation, question]), running.signal);
  setRunning(null);
  following(() => reply.finish(error));

  const { content, reasoning } = reply;
  if (!error || content || reasoning) {
    conversation.push(question, { role: "assistant", content, reasoning_content: reasoning || null });
  } else if (conversation === history && !prompt.value) {
    // Nothing came of it, so the message goes back to the composer, to be fixed and sent again.
    asked.remove();
    reply.node.remove();
    prompt.value = text;
    images.forEach(attachImage);
    setNotice(notice, error.name === "AbortError" ? null : error.message);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = prompt.value.trim();
  const images = attachedImages();
  if (running || !picker.value || !(text || images.length)) return;
  if (!settings.checkValidity()) {
    settings.showPopover();
    settings.reportValidity();
    return;
  }
  prompt.value = "";
  clearImages();
  setNotice(notice, null);
  exchange(text, images);
};
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  prompt.form.requestSubmit();
};
byId("chat").onkeydown = (event) => {
  if (event.key === "Escape" && !settings.matches(":popover-open")) running?.abort();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
  setNotice(notice, null);
  prompt.focus();
};
