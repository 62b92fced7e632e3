// Keeps the end of the conversation in view as it grows, unless the reader is busy further up.

import { byId } from "./dom.js";

const scroller = byId("scroller");
let following = true;
let lastTop = 0;

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

for (const type of ["focusin", "selectstart"]) {
  scroller.addEventListener(type, ({ target }) => {
    if (target.parentElement.closest(".answer")) following = false;
  });
}

scroller.onscroll = () => {
  if (scroller.scrollTop === lastTop) return;
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};

const observer = new ResizeObserver(() => following && scrollToEnd());
observer.observe(byId("turns"));
observer.observe(scroller);
