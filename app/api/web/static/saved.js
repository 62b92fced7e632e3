// Keeps the chat in sessionStorage, so that it outlasts a reload and goes when the tab closes.

import { sum } from "./format.js";

const STORED = "corral-chat";

export const savedChat = () => JSON.parse(sessionStorage.getItem(STORED));

const imageBytes = ({ images }) => sum(images, (url) => url.length);

/** Browsers allow about 5 MB. If the chat is larger, it loses its images, the largest first. */
export function saveChat(chat) {
  try {
    sessionStorage.setItem(STORED, JSON.stringify(chat));
  } catch {
    const copy = structuredClone(chat);
    const messages = [...copy.exchanges.map(({ question }) => question), copy.draft];
    const [message] = messages.sort((a, b) => imageBytes(b) - imageBytes(a));
    if (!message.images.length) return sessionStorage.removeItem(STORED);
    Object.assign(message, { images: [], lostImages: true });
    saveChat(copy);
  }
}
