// The conversations that New chat, Regenerate or Resend have replaced, newest first.

import { button, byId, el } from "./dom.js";
import { clock } from "./format.js";

const MOST = 50;
// Each is `{time, exchanges}`, with the exchanges as they are saved.
let earlier = [];
let onOpen = null;

export const earlierChats = () => earlier;

export function onOpenEarlier(listener) {
  onOpen = listener;
}

function item(chat) {
  const { question, reply } = chat.exchanges.at(-1);
  const open = () => {
    byId("history").hidePopover();
    takeBack(chat);
    onOpen(chat.exchanges);
  };
  const node = button(`${clock(chat.time)} ${question.text.slice(0, 80) || "An image"}`, open);
  node.append(el("span", { class: "muted" }, reply.content.slice(0, 80)));
  return node;
}

export function setEarlierChats(chats) {
  earlier = chats.slice(0, MOST);
  byId("history-open").hidden = !earlier.length;
  byId("history").replaceChildren(...earlier.map(item));
}

/** Returns what `takeBack` takes. */
export function setAside(exchanges) {
  const chat = { time: Date.now() / 1000, exchanges };
  if (exchanges.length) setEarlierChats([chat, ...earlier]);
  return chat;
}

export const takeBack = (chat) => setEarlierChats(earlier.filter((each) => each !== chat));
