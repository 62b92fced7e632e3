// Keeps the end of the conversation in view as it grows, unless the reader has scrolled up.

import { byId } from "./dom.js";

const scroller = byId("scroller");
let following = true;
let lastTop = 0;

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};

const observer = new ResizeObserver(() => following && scrollToEnd());
observer.observe(byId("turns"));
observer.observe(scroller);
