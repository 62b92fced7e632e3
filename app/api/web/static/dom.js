// Strings only ever become text nodes, so nothing from a model or the server can turn into markup.

export const byId = (id) => document.getElementById(id);

export const el = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Leaves unchanged text alone, which keeps a selection and spares a screen reader repeats. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setNotice(node, message) {
  setText(node, message ?? "");
  node.hidden = !message;
}

/** Makes the children from `start` on equal `children`, in place: focus, scroll and selection stay. */
export function patch(parent, children, start = 0) {
  const olds = [];
  for (let old = parent.childNodes[start]; old; old = old.nextSibling) olds.push(old);
  children.forEach((child, index) => (olds[index] ? update(olds[index], child) : parent.append(child)));
  for (const old of olds.slice(children.length)) old.remove();
}

function update(old, node) {
  if (old.isEqualNode(node)) return;
  if (old instanceof Text && node instanceof Text) {
    let same = 0;
    while (same < old.length && old.data[same] === node.data[same]) same++;
    old.replaceData(same, old.length, node.data.slice(same));
  } else if (!old.cloneNode().isEqualNode(node.cloneNode())) {
    old.replaceWith(node);
  } else if (!old.matches("button")) {
    // A button keeps its text and its handler, so its `aria-label` must name what it acts on.
    patch(old, [...node.childNodes]);
  }
}

export function button(label, onclick, attributes = { class: "quiet" }) {
  return Object.assign(el("button", { type: "button", ...attributes }, label), { onclick });
}

/** Shows a fraction, or with null that something is under way. */
export function setProgress(bar, fraction) {
  if (fraction) bar.value = fraction;
  else bar.removeAttribute("value");
}

/** A bar of `{kind, share}` parts, in which the kind gives the colour. */
export function meter(parts) {
  const bars = parts.map(({ kind, share }) => {
    const bar = el("span", { class: kind });
    bar.style.width = `${(100 * share).toFixed(2)}%`;
    return bar;
  });
  return el("div", { class: "meter", "aria-hidden": true }, ...bars);
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
