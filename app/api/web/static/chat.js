// The conversation. `exchanges` is both what the screen shows and what the next request sends.

import { stream, wasStopped } from "./api.js";
import { attachImage, attachedImages, clearImages } from "./attachments.js";
import { button, byId, setNotice } from "./dom.js";
import { earlierChats, onOpenEarlier, setAside, setEarlierChats, takeBack } from "./history.js";
import { chosenModel, isBlind, wantModel, wantedModel } from "./picker.js";
import { Question, sendOnEnter } from "./question.js";
import { CONTEXT_ADVICE, Reply } from "./reply.js";
import { saveChat, savedChat } from "./saved.js";
import { scrollToEnd } from "./scroll.js";
import { checkSettings, restoreSettings, settingValues, withSettings } from "./settings.js";
import { follow, isCurrent, onStatus, showForNow } from "./status.js";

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

/** The exchanges as they are saved, with any edit that has not been sent. */
const records = () =>
  exchanges.map(({ question, reply }) => ({ question: question.record, edit: question.editedText, reply: reply.record }));

function showRecords(list) {
  show(list.map(({ question, reply }) => makeExchange(question, reply)));
  for (const { reply } of exchanges) reply.finish(null);
  const edit = list.at(-1)?.edit;
  if (edit !== undefined) exchanges.at(-1).question.edit(edit);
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

const UNSEEN = "This model cannot see the earlier images. It was given a note in place of each.";
const CUT = "The conversation was cut to fit, so the model did not see all of it.";

/** Streams into `reply`. Resolves to the error that ended it, if any. */
async function receive(reply, signal) {
  const id = `page-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  // The profile tells a full context from a token limit, which share one `finish_reason`.
  const body = { model: reply.record.model, ...withSettings(messages()), profile: true };
  const hasImages = exchanges.some(({ question }) => question.record.images.length);
  const warn = (headers) => {
    if (headers.has("x-replaced-parts")) reply.warn(UNSEEN);
    if (headers.has("x-truncated")) reply.warn(CUT);
  };
  follow(id);
  try {
    for await (const chunk of stream("v1/chat/completions", body, signal, { "x-request-id": id }, warn)) reply.add(chunk);
    return null;
  } catch (error) {
    const isFull = error.code === "context_length_exceeded";
    if (isFull) error.message = `The context is full. ${CONTEXT_ADVICE} ${error.message}`;
    return error;
  } finally {
    follow("");
    // After a slow load, the headers were sent before the server knew.
    if (hasImages) isBlind(body.model).then((is) => is && reply.warn(UNSEEN));
  }
}

function mayAsk() {
  if (running) return false;
  if (chosenModel()) return checkSettings();
  const cause = isCurrent() ? "no model is chosen" : "the page is not connected to the server";
  showForNow(notice, `It was not sent, because ${cause}.`);
  return false;
}

/** Asks a question after the `kept` exchanges. If nothing comes of it, all is as before, and this is false. */
async function ask(kept, questionRecord) {
  const before = exchanges;
  const last = before.at(-1)?.question;
  const edit = last?.editedText;
  const replaces = kept.length < before.length;
  if (turns.contains(document.activeElement)) prompt.focus();
  if (replaces && edit?.trim() === questionRecord.text) last.closeEditor();
  const aside = (replaces || edit !== undefined) && setAside(records());
  last?.closeEditor();
  const exchange = makeExchange(questionRecord, { model: chosenModel() });
  wantModel(chosenModel());
  showForNow(notice, null);
  show([...kept, exchange]);
  setRunning(new AbortController());
  const error = await receive(exchange.reply, running.signal);
  setRunning(null);
  exchange.reply.finish(error);
  const isRefused = Boolean(error) && !wasStopped(error);
  const isUndone = exchanges.includes(exchange) && exchange.reply.isEmpty && (isRefused || (replaces && Boolean(error)));
  if (isUndone) {
    takeBack(aside);
    show(before);
    if (edit !== undefined) last.edit(edit);
    if (isRefused) setNotice(notice, error.status ? error.message : "No reply came, as the connection to the server failed.");
  }
  save();
  return !isUndone;
}

function regenerate() {
  resend(exchanges.at(-1).question.record.text);
}

function resend(text) {
  if (mayAsk()) ask(exchanges.slice(0, -1), { ...exchanges.at(-1).question.record, text });
}

/** The conversation on screen moves to the history. */
function switchTo(list) {
  running?.abort();
  setAside(records());
  prompt.focus();
  showRecords(list);
  showForNow(notice, null);
  save();
}

const draft = () => ({ text: prompt.value.trim(), images: attachedImages() });

/** Puts a message back into the composer, before whatever has been typed since. */
function handBack({ text, images }) {
  prompt.value = [text, prompt.value].filter(Boolean).join("\n\n");
  images.forEach(attachImage);
}

function save() {
  const chat = { exchanges: records(), earlier: earlierChats(), draft: draft() };
  saveChat({ ...chat, settings: settingValues(), model: wantedModel() });
}

function restore(chat) {
  showRecords(chat.exchanges);
  // A tab that was open during an upgrade may have saved none.
  setEarlierChats(chat.earlier ?? []);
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
// The focus may be nowhere, as after a click on the background.
document.addEventListener("keydown", (event) => {
  const closesSomething = document.querySelector(":popover-open, dialog[open]");
  if (event.key === "Escape" && !byId("chat").hidden && !closesSomething) running?.abort();
});
byId("model").addEventListener("change", () => showForNow(notice, null));
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => switchTo([]);
onOpenEarlier(switchTo);
onStatus((status) => running?.signal.aborted === false && exchanges.at(-1)?.reply.showStatus(status));
// A phone may discard a hidden tab without any further event.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);
// Otherwise a reload would break the stream first, and the reply would be saved as a failure.
addEventListener("beforeunload", () => running?.abort());

const saved = savedChat();
if (saved) restore(saved);
