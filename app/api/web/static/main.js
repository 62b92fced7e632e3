import { showChat } from "./chat.js";
import { byId } from "./dom.js";
import { askForKey } from "./key.js";
import { watchPool } from "./pool.js";

function route() {
  const view = location.hash === "#chat" ? "chat" : "pool";
  for (const link of document.querySelectorAll("nav a")) {
    const current = link.hash === `#${view}`;
    link.ariaCurrent = current ? "page" : null;
    byId(link.hash.slice(1)).hidden = !current;
    if (current) document.title = `${link.textContent} · Corral`;
  }
  if (view === "chat") showChat();
}

byId("key-open").onclick = async () => {
  if (await askForKey("The key is sent only to this server.")) route();
};
addEventListener("hashchange", route);
route();
watchPool();
