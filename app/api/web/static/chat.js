// The conversation. `exchanges` is both what the screen shows and what the next request sends.

import { stream, wasStopped } from "./api.js";
import { attachImage, attachedImages, clearImages } from "./attachments.js";
import { button, byId, setNotice } from "./dom.js";
import { chosenModel, wantModel, wantedModel } from "./picker.js";
import { Question, sendOnEnter } from "./question.js";
import { CONTEXT_ADVICE, Reply } from "./reply.js";
import { saveChat, savedChat } from "./saved.js";
import { scrollToEnd } from "./scroll.js";
import { checkSettings, restoreSettings, settingValues, withSettings } from "./settings.js";
import { follow, isCurrent, onStatus, showFailure } from "./status.js";

const prompt = byId("prompt");
const turns = byId("turns");
const notice = byId("chat-notice");

// Each is `{question, reply}`.
let exchanges = [];
let running = null;

function show(list) {
  exchanges = list;
  const nodes = list.flatMap(({ question, reply }) => [question.node, reply.node]);
  for (const node of [...turns.children]) if (!nodes.includes(node)) node.remove();
  turns.append(...nodes.slice(turns.children.length));
  scrollToEnd();
}

function makeExchange(questionRecord, replyRecord) {
  const reply = new Reply(replyRecord);
  reply.tools.append(button("Regenerate", regenerate, { class: "quiet last-only" }));
  return { question: new Question(questionRecord, resend), reply };
}

function messages() {
  return exchanges.flatMap(({ question, reply }) => {
    const { content, reasoning } = reply.record;
    const answer = { role: "assistant", content, reasoning_content: reasoning || null };
    return reply.isEmpty ? [question.message] : [question.message, answer];
  });
}

function setRunning(controller) {
  running = controller;
  const [shown, gone] = controller ? ["stop", "send"] : ["send", "stop"];
  if (document.activeElement === byId(gone)) prompt.focus();
  byId(shown).hidden = false;
  byId(gone).hidden = true;
  turns.classList.toggle("running", Boolean(controller));
}

/** Streams into `reply`. Resolves to the error that ended it, if any. */
async function receive(reply, signal) {
  const id = `page-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  // The profile tells a full context from a token limit, which share one `finish_reason`.
  const body = { model: reply.record.model, ...withSettings(messages()), profile: true };
  follow(id);
  try {
    for await (const chunk of stream("v1/chat/completions", body, signal, { "x-request-id": id })) reply.add(chunk);
    return null;
  } catch (error) {
    const isFull = error.code === "context_length_exceeded";
    if (isFull) error.message = `The context is full. ${CONTEXT_ADVICE} ${error.message}`;
    return error;
  } finally {
    follow("");
  }
}

function mayAsk() {
  if (running) return false;
  if (chosenModel()) return checkSettings();
  if (isCurrent()) setNotice(notice, "There is no model to send it to yet. The Pool view lists the models.");
  else showFailure(notice, new Error("It was not sent, because the page is not connected to the server."));
  return false;
}

/** Asks a question after the `earlier` exchanges. If it is refused, all is as before, and this is false. */
async function ask(earlier, questionRecord) {
  const before = exchanges;
  const exchange = makeExchange(questionRecord, { model: chosenModel() });
  wantModel(chosenModel());
  showFailure(notice, null);
  before.at(-1)?.question.closeEditor();
  if (turns.contains(document.activeElement)) prompt.focus();
  show([...earlier, exchange]);
  setRunning(new AbortController());
  const error = await receive(exchange.reply, running.signal);
  setRunning(null);
  exchange.reply.finish(error);
  const isRefused = Boolean(error) && !wasStopped(error) && exchange.reply.isEmpty;
  if (isRefused) {
    show(before);
    showFailure(notice, error);
  }
  save();
  return !isRefused;
}

function regenerate() {
  if (mayAsk()) ask(exchanges.slice(0, -1), exchanges.at(-1).question.record);
}

async function resend(text) {
  const { question } = exchanges.at(-1);
  if (mayAsk() && !(await ask(exchanges.slice(0, -1), { ...question.record, text }))) question.edit(text);
}

const draft = () => ({ text: prompt.value.trim(), images: attachedImages() });

/** Puts a message back into the composer, before whatever has been typed since. */
function handBack({ text, images }) {
  prompt.value = [text, prompt.value].filter(Boolean).join("\n\n");
  images.forEach(attachImage);
}

function save() {
  const records = exchanges.map(({ question, reply }) => ({ question: question.record, reply: reply.record }));
  saveChat({ exchanges: records, draft: draft(), settings: settingValues(), model: wantedModel() });
}

function restore(chat) {
  show(chat.exchanges.map(({ question, reply }) => makeExchange(question, reply)));
  for (const { reply } of exchanges) reply.finish(null);
  handBack(chat.draft);
  if (chat.draft.lostImages) setNotice(notice, "The images that you had not sent were too large to keep.");
  restoreSettings(chat.settings);
  wantModel(chat.model);
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  const message = draft();
  if (!(message.text || message.images.length) || !mayAsk()) return;
  prompt.value = "";
  clearImages();
  if (!(await ask(exchanges, message))) handBack(message);
};
prompt.onkeydown = sendOnEnter;
byId("chat").onkeydown = (event) => {
  if (event.key === "Escape" && !byId("settings").matches(":popover-open")) running?.abort();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  running?.abort();
  show([]);
  showFailure(notice, null);
  save();
  prompt.focus();
};
onStatus((status) => running && exchanges.at(-1)?.reply.showStatus(status));
// A phone may discard a hidden tab without any further event.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);
// Otherwise a reload would break the stream first, and the reply would be saved as a failure.
addEventListener("beforeunload", () => running?.abort());

const saved = savedChat();
if (saved) restore(saved);
