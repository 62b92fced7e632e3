// Keeps the chat in sessionStorage, so that it outlasts a reload and goes when the tab closes.

const STORED = "corral-chat";

export const savedChat = () => JSON.parse(sessionStorage.getItem(STORED));

/** Browsers allow about 5 MB. If the chat is larger, it loses its images, the oldest first. */
export function saveChat(chat) {
  try {
    sessionStorage.setItem(STORED, JSON.stringify(chat));
  } catch {
    const copy = structuredClone(chat);
    const message = [...copy.exchanges.map(({ question }) => question), copy.draft].find(({ images }) => images.length);
    if (!message) return sessionStorage.removeItem(STORED);
    Object.assign(message, { images: [], lostImages: true });
    saveChat(copy);
  }
}
