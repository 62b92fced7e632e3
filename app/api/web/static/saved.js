// Keeps the chat in sessionStorage, so that it outlasts a reload and goes when the tab closes.

import { sum } from "./format.js";

const STORED = "corral-chat";

export const savedChat = () => JSON.parse(sessionStorage.getItem(STORED));

const imageBytes = ({ images }) => sum(images, (url) => url.length);

/** Drops one thing: the largest images, earlier chats' first, or else the oldest chat. False if none is left. */
function shrink(chat) {
  const questions = ({ exchanges }) => exchanges.map(({ question }) => question);
  const largest = (messages) => messages.filter(imageBytes).sort((a, b) => imageBytes(b) - imageBytes(a))[0];
  const message = largest(chat.earlier.flatMap(questions)) ?? largest([...questions(chat), chat.draft]);
  return Boolean(message ? Object.assign(message, { images: [], lostImages: true }) : chat.earlier.pop());
}

function store(chat) {
  try {
    sessionStorage.setItem(STORED, JSON.stringify(chat));
    return true;
  } catch {
    return false;
  }
}

/** Browsers allow about 5 MB. What is on screen stays whole, even if less is saved. */
export function saveChat(chat) {
  if (store(chat)) return;
  const copy = structuredClone(chat);
  while (shrink(copy)) if (store(copy)) return;
  sessionStorage.removeItem(STORED);
}
