// Creates and patches DOM nodes. Strings become text nodes, so they are never parsed as HTML.

const SVG_TAGS = new Set(["svg", "g", "path", "circle", "line", "rect", "text", "title", "defs", "marker", "svg:a"]);

/** Hyperscript: h("td.number", {title: "…"}, "text", child, [children]). Null and false are omitted. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  node.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  node.handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) node[name] = node.handlers[name] = value;
    else if (name === "style") Object.entries(value).forEach(([property, propertyValue]) => node.style.setProperty(property, propertyValue));
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...rest.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Patches the children of `parent` to match `newChildren`. Reusing nodes preserves focus and scroll position. */
export function updateChildren(parent, newChildren) {
  const oldChildren = [...parent.childNodes];
  newChildren.forEach((node, index) => {
    const oldNode = oldChildren[index];
    if (!oldNode) parent.append(node);
    else if (oldNode.nodeName !== node.nodeName || oldNode.dataset?.key !== node.dataset?.key) oldNode.replaceWith(node);
    else if (oldNode.nodeType !== Node.TEXT_NODE) patchElement(oldNode, node);
    else if (oldNode.data !== node.data) oldNode.data = node.data;
  });
  oldChildren.slice(newChildren.length).forEach((node) => node.remove());
}

function patchElement(oldNode, node) {
  if (oldNode === node) return;
  for (const { name } of [...oldNode.attributes]) if (!node.hasAttribute(name)) oldNode.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    // The content security policy allows styles only through the object model.
    if (name === "style") oldNode.style.cssText = node.style.cssText;
    else if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
  }
  for (const name of Object.keys(oldNode.handlers ?? {})) oldNode[name] = null;
  Object.assign(oldNode, (oldNode.handlers = node.handlers));
  updateChildren(oldNode, [...node.childNodes]);
}
