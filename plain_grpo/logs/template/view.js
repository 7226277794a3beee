// ---- The view: all that the reader has chosen, as in #right=false&order=longest.
// A choice only changes the URL, and the page is drawn from the URL alone. So Back, a reload and a link all work.

let view = {};
const parts = [];

// Has `drawPart` called whenever one of these keys changes. The key "hide" also stands for "hide.reward".
function drawWith(keys, drawPart) {
  parts.push({ keys, drawPart, drawnFor: null });
}

// Changes some keys, and an empty value removes one. With `replace`, Back passes over the change.
function go(changes, { replace = false, state = null } = {}) {
  const url = new URLSearchParams(location.hash.slice(1));
  for (const [key, value] of Object.entries(changes)) {
    if (value === "") url.delete(key);
    else url.set(key, value);
  }
  if (replace) history.replaceState(state, "", `#${url}`);
  else history.pushState(state, "", `#${url}`);
  draw();
}

// Sets each control from the URL, and reads it back. So a value that it cannot show gives way to its default.
function readView() {
  const chosen = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  for (const control of document.querySelectorAll("select[name], input[name]")) {
    const wanted = chosen[control.name] ?? "";
    if (control.value !== wanted) control.value = wanted;  // setting it again would move the caret
    if (control.selectedIndex === -1) {
      control.selectedIndex = Math.max(0, [...control.options].findIndex(option => option.defaultSelected));
    }
    chosen[control.name] = control.value;
  }
  return chosen;
}

function draw() {
  const focused = document.activeElement;
  view = readView();
  for (const part of parts) {
    const relevant = Object.entries(view).filter(([key]) => part.keys.includes(key.split(".")[0]));
    const drawFor = JSON.stringify(relevant.sort());
    if (drawFor !== part.drawnFor) part.drawPart();
    part.drawnFor = drawFor;
  }
  if (!focused.isConnected) document.getElementById(focused.id)?.focus({ preventScroll: true });
}

// The first few items of a long list. How many are shown is the view's `key`.
function list(key, items, makeItem, first, container = "div") {
  const shown = Math.max(first, Number(view[key]) || 0);
  function showMore() {
    go({ [key]: shown + 100 }, { replace: true });
    const firstNew = document.getElementById(`list-${key}`).children[shown];
    if (firstNew.tabIndex < 0) firstNew.tabIndex = -1;  // a card can then take the focus, as a button does
    firstNew.focus();
  }
  return [
    el(container, { id: `list-${key}` }, items.slice(0, shown).map(item => makeItem(item))),
    items.length > shown && el("button.more", { onclick: showMore }, "Show more"),
  ];
}

function onControl({ target }) {
  if (!target.name) return;
  const typing = target.tagName === "INPUT" ? target.name : null;  // all the letters of a search are one step back
  const goesOn = typing !== null && history.state === typing;
  go({ [target.name]: target.value }, { replace: goesOn, state: typing });
}

function showSection() {
  const heading = document.getElementById(view.section);
  heading?.scrollIntoView();
  heading?.focus();
}

function start() {
  document.oninput = onControl;
  document.onsubmit = event => event.preventDefault();
  for (const button of document.querySelectorAll("nav button")) {
    button.onclick = () => {
      go({ section: button.value });
      showSection();
    };
  }
  window.onpopstate = draw;
  draw();
  // After a reload or Back, the browser itself scrolls to where the reader was.
  if (performance.getEntriesByType("navigation")[0]?.type === "navigate") showSection();
}
