// Shows a growing text as Markdown. The server parses it, and is sent only the blocks that can
// still change. Text that it has yet to see is shown as it came, so a reply never waits for it.

import { post } from "./api.js";
import { copyButton } from "./copy.js";
import { el, patch, sleep } from "./dom.js";
import { isCurrent } from "./status.js";

// The server's LONGEST_PIECE, in whole characters.
const PIECE = /^.{0,16384}/su;
const PAUSE_MS = 80;
const RETRY_MS = 2000;
// A long block is parsed again only once it has grown by this share, which keeps the cost linear.
const GROWTH = 1 / 32;
const HOLDS_TEXT = "p, ul, ol, li, blockquote, .code, pre, .lines";
// Code is split into blocks of lines, so that the browser lays out only the last one as it grows.
const LINES = /(?:[^\n]*\n){0,49}[^\n]*\n?/g;

function build(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, children] = node;
  if (tag === "pre") return code(children[0]);
  const element = el(tag, attributes);
  for (const child of children) element.append(build(child));
  if (tag === "a") return Object.assign(element, { target: "_blank", rel: "noopener noreferrer" });
  return tag === "table" ? el("div", { class: "table", tabindex: 0 }, element) : element;
}

function code(text) {
  const blocks = text.match(LINES).filter(Boolean).map((lines) => el("span", { class: "lines" }, lines));
  const pre = el("pre", { tabindex: 0 }, ...blocks);
  return el("div", { class: "code" }, copyButton("Copy code", () => pre.textContent), pre);
}

/** The element in which the text goes on. */
function end(node) {
  const last = node.lastChild;
  return last?.matches?.(HOLDS_TEXT) ? end(last) : node;
}

export class Markdown {
  node = el("div", { class: "answer" });
  #settled = 0;
  // The source of the blocks after the settled ones, and the text that has come since.
  #rest = "";
  #fresh = "";
  #unparsed = this.node.appendChild(el("span", { class: "unparsed" }));
  #isWhole = false;
  #isParsing = false;

  append(text) {
    this.#fresh += text;
    this.#unparsed.append(text);
    this.#catchUp();
  }

  finish() {
    this.#isWhole = true;
    this.#catchUp();
  }

  async #catchUp() {
    if (this.#isParsing) return;
    this.#isParsing = true;
    while (this.#fresh.trim() && (this.#isWhole || this.#fresh.length > GROWTH * this.#rest.length)) {
      const parsed = isCurrent() && (await this.#parse());
      await sleep(parsed ? PAUSE_MS : RETRY_MS);
      if (!this.node.isConnected) break;
    }
    if (this.#isWhole && !this.#fresh.trim()) this.#unparsed.remove();
    this.#isParsing = false;
  }

  async #parse() {
    // The parser would drop a space at the end, which the next word needs.
    const [most] = this.#fresh.match(PIECE);
    const piece = most.trimEnd() || most;
    const parsed = await post("page/markdown", { text: this.#rest + piece }).catch(() => null);
    if (!parsed) return false;
    this.#rest = parsed.rest;
    this.#fresh = this.#fresh.slice(piece.length);
    this.#unparsed.remove();
    patch(this.node, [...parsed.settled, ...parsed.open].map(build), this.#settled);
    this.#settled += parsed.settled.length;
    this.#unparsed.textContent = this.#fresh;
    end(this.node).append(this.#unparsed);
    return true;
  }
}
