import "./chat.js";
import "./pool.js";
import { byId } from "./dom.js";
import { watchServer } from "./status.js";

function route() {
  const view = location.hash === "#chat" ? "chat" : "pool";
  for (const link of document.querySelectorAll("nav a")) {
    const current = link.hash === `#${view}`;
    link.ariaCurrent = current ? "page" : null;
    byId(link.hash.slice(1)).hidden = !current;
    if (current) document.title = `${link.textContent} · Corral`;
  }
}

/** A button often gives way to its opposite, which a double click or a held key would press too. */
function ignoreRepeat(event) {
  const isRepeat = event.detail > 1 || (event.repeat && event.key === "Enter");
  if (!isRepeat || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const type of ["mousedown", "click", "keydown"]) addEventListener(type, ignoreRepeat, { capture: true });
addEventListener("hashchange", route);
route();
watchServer();
