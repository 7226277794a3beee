// ---- Making elements, and writing numbers

const $ = selector => document.querySelector(selector);
const SHAPES = ["svg", "g", "polyline", "polygon", "line", "text", "circle"];

// As in el("p.dim", { id: "x" }, "some text"). An attribute such as `onclick` takes a function.
function el(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const namespace = SHAPES.includes(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const node = document.createElementNS(namespace, tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node[key] = value;
    else if (value !== false) node.setAttribute(key, value);
  }
  return fill(node, children);
}

// Every text reaches the page through `append`, which never reads it as HTML. Children such as false are left out.
function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child);
  }
  return node;
}

// Short items side by side, which wrap as wholes.
function facts(...items) {
  return el("div.facts", {}, items.flat().filter(Boolean).map(item => el("span", {}, item)));
}

function number(x, digits = 4) {
  if (x === null) return "none";
  const size = Math.abs(x);
  const rounded = Number(x.toPrecision(digits));
  if (size >= 1e12 || (size > 0 && size < 0.001)) return rounded.toExponential();
  return size >= 1000 ? Math.round(x).toLocaleString("en") : String(rounded);
}

function count(n, thing) {
  return `${number(n)} ${thing}${n === 1 ? "" : "s"}`;
}

function clamp(x, low, high) {
  return Math.max(low, Math.min(high, x));
}

// Where an arrow key, Home or End leads in a row of `length` things. For any other key, it is null.
function placeAfterKey(event, place, length) {
  const next = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: length - 1 }[event.key];
  if (next === undefined || event.altKey || event.metaKey) return null;  // with those, an arrow is Back or Forward
  event.preventDefault();
  return clamp(next, 0, length - 1);
}
