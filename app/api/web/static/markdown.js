// The little Markdown that replies lean on. Links, images and HTML deliberately stay as typed.

import { el } from "./dom.js";

const FENCE = /^\s*```/;
const HEADING = /^#{1,6} +(.*)/;
const ITEM = /^(?:[-*]|(\d+)\.) +(.*)/;
const SPAN = /(`[^`\n]+`|\*\*[^*\n]+\*\*)/;

function spans(text) {
  return text.split(SPAN).map((part, index) => {
    if (index % 2 === 0) return part;
    return part[0] === "`" ? el("code", {}, part.slice(1, -1)) : el("strong", {}, part.slice(2, -2));
  });
}

export function renderMarkdown(text) {
  const blocks = [];
  let open = null;
  const start = (tag, attributes = {}) => blocks.push((open = el(tag, attributes)));
  const addLine = (...parts) => open.append(open.hasChildNodes() ? "\n" : "", ...parts);

  for (const line of text.split("\n")) {
    const heading = HEADING.exec(line);
    const item = ITEM.exec(line);
    if (open?.localName === "pre") {
      if (FENCE.test(line)) open = null;
      else addLine(line);
    } else if (FENCE.test(line)) {
      start("pre", { tabindex: 0 });
    } else if (!line.trim()) {
      open = null;
    } else if (heading) {
      start("h3");
      addLine(...spans(heading[1]));
    } else if (item) {
      const tag = item[1] ? "ol" : "ul";
      if (open?.localName !== tag) start(tag);
      open.append(el("li", item[1] ? { value: item[1] } : {}, ...spans(item[2])));
    } else {
      if (open?.localName !== "p") start("p");
      addLine(...spans(line));
    }
  }
  return blocks;
}
