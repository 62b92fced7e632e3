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

/** Replaces the children from `start` on, but keeps those that have not changed. */
export function patch(parent, children, start = 0) {
  const olds = [];
  for (let old = parent.children[start]; old; old = old.nextElementSibling) olds.push(old);
  children.forEach((child, index) => {
    const old = olds[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  for (const old of olds.slice(children.length)) old.remove();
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
