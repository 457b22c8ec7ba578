// Views describe elements with `h`, and `patch` makes the page match. Text is never read as HTML.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked", "open"]);
const drawn = new WeakMap();

/** `tag` may end in classes, as in "button.chip". A child may be a list, a text, or empty. */
export function h(tag, props, ...children) {
  const [name, ...classes] = tag.split(".");
  const { key, ...rest } = props ?? {};
  const className = [...classes, rest.class].filter(Boolean).join(" ");
  return { name, key, props: { ...rest, class: className || null }, children };
}

/** An element keeps its identity, and with it focus and playback, while its key or its place is the same. */
export function patch(parent, children) {
  const wanted = flattened(children, "");
  const present = new Map();
  const ids = new Set(wanted.map(({ id }) => id));
  for (const element of [...parent.childNodes]) {
    const id = drawn.get(element)?.id;
    if (ids.has(id)) present.set(id, element);
    else element.remove();
  }
  let next = parent.firstChild;
  for (const { id, node } of wanted) {
    const isNew = !present.has(id);
    const element = present.get(id) ?? created(node, parent);
    if (element === next) next = next.nextSibling;
    else parent.insertBefore(element, next);
    bringUpToDate(element, id, node);
    if (isNew) node.props?.mounted?.(element);
    node.props?.updated?.(element);
  }
}

/** If `change` removes the control that has the focus, the nearest part that is left takes it. Tab goes on from there. */
export function keepingFocus(root, change) {
  const around = [];
  for (let element = root.activeElement; element; element = element.parentElement) around.push(element);
  change();
  if (!around.length || around[0].isConnected || root.activeElement) return;
  const nearest = around.find((element) => element.isConnected);
  nearest.tabIndex = -1;
  nearest.focus({ preventScroll: true });
}

function flattened(children, place) {
  return children.flatMap((node, index) => {
    if (Array.isArray(node)) return flattened(node, `${place}${index}.`);
    if (!node) return [];
    return [{ id: `${node.name ?? "text"} ${place}${node.key == null ? index : `#${node.key}`}`, node }];
  });
}

function created(node, parent) {
  if (!node.name) return document.createTextNode("");
  const isDrawing = node.name === "svg" || parent.namespaceURI === SVG;
  return isDrawing ? document.createElementNS(SVG, node.name) : document.createElement(node.name);
}

function bringUpToDate(element, id, node) {
  const before = drawn.get(element)?.props ?? {};
  drawn.set(element, { id, props: node.props });
  if (!node.name) {
    if (element.data !== String(node)) element.data = node;
    return;
  }
  const names = Object.keys({ ...before, ...node.props });
  for (const name of names) {
    if (!PROPERTIES.has(name) && node.props[name] !== before[name]) setAttribute(element, name, node.props[name]);
  }
  if (!node.props.updated) patch(element, node.children); // With `updated`, a view fills the element itself.
  for (const name of names.filter((name) => PROPERTIES.has(name))) {
    const value = name === "value" ? String(node.props.value ?? "") : Boolean(node.props[name]);
    if (element[name] !== value) element[name] = value;
  }
}

function setAttribute(element, name, value) {
  if (name === "mounted" || name === "updated") return;
  // A handler that returned false would cancel its event.
  if (name.startsWith("on")) element[name] = value ? (event) => void value(event) : null;
  else if (name.startsWith("aria-") && typeof value === "boolean") element.setAttribute(name, String(value));
  else if (value == null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}
