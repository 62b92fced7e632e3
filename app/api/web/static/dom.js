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

/** Like `replaceChildren`, but keeps the nodes that have not changed. */
export function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}
