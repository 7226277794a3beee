// ---- A completion's text, with its tokens shaded, and their values.
// `logp` and `entropy` are in hundredths and have no sign. They cover only the model's own tokens.

function shading(nats) {
  return `background: rgb(var(--shade) / ${(0.8 * (1 - Math.exp(-nats / 2.5))).toFixed(3)})`;
}

function drawTokenKey() {
  const sign = view.shade === "logp" ? -1 : 1;
  const steps = [0, 0.5, 1, 2, 4, 8].map(nats => el("span", { style: shading(nats) }, number(sign * nats)));
  fill($("#scale"), view.shade !== "none" && [view.shade === "logp" ? "log-prob " : "entropy ", steps]);
  fill($("#token"), "For a token's values, point at it or tap it. Or tab to its text, and use the arrow keys.");
}

// A newline has no width, so it gets a sign that can be shaded.
function withNewlineSigns(token) {
  return token.split(/(\n)/).map(piece => piece === "\n" ? el("span.newline", {}, piece) : piece);
}

// `own` counts the model's own tokens before this one.
function tokenSpan(c, token, own, isMatch) {
  const span = el("span.token", { style: shading((c[view.shade]?.[own] ?? 0) / 100) }, withNewlineSigns(token));
  span.classList.toggle("match", isMatch);
  span.classList.toggle("stop", own === c.logp.length - 1 && c.ended === "stop token");
  return span;
}

// The model's turns and the replies between them. Outside an episode, there is only one turn.
function turnsOf(c) {
  const matches = matchesIn(c.text, "completions");
  const parts = [];
  let own = 0, turns = 0, start = 0;
  c.tokens.forEach((token, i) => {
    const isOwn = !c.mask || c.mask[i];
    if (i === 0 || c.mask?.[i] !== c.mask?.[i - 1]) {
      if (!c.mask) parts.push(el("div"));
      else if (isOwn) parts.push(el("div.part", { "data-label": `the model, turn ${++turns}` }));
      else parts.push(el("div.part.reply", { "data-label": "reply, not trained on" }));
    }
    const end = start + token.length;
    const isMatch = matches.some(match => match[0] < end && start < match[1]);
    if (isOwn) parts.at(-1).append(tokenSpan(c, token, own++, isMatch));
    else parts.at(-1).append(isMatch ? el("mark", {}, token) : token);
    start = end;
  });
  return parts;
}

function completionText(c) {
  if (!c.tokens) return el("div.text", {}, highlighted(c.text, "completions"));
  const text = el("div.text", { id: `text-${c.group.id}-${c.place}`, tabindex: 0 }, turnsOf(c));
  const spans = [...text.querySelectorAll(".token")];
  let place = 0;

  function read(newPlace) {
    if (!spans[newPlace]) return;
    place = newPlace;
    $(".token.chosen")?.classList.remove("chosen");
    spans[place].classList.add("chosen");
    const name = spans[place].matches(".stop") ? "stop" : JSON.stringify(spans[place].textContent);
    const values = `log-prob ${number(-c.logp[place] / 100)}, entropy ${number(c.entropy[place] / 100)}`;
    fill($("#token"), `Token ${place + 1} of ${spans.length}, `, el("code", {}, name), `: ${values}`);
  }
  text.onfocus = () => read(place);
  text.onpointermove = text.onpointerdown = event => read(spans.indexOf(event.target.closest(".token")));
  text.onkeydown = event => {
    read(placeAfterKey(event, place, spans.length));
    if (event.defaultPrevented) spans[place].scrollIntoView({ block: "nearest" });
  };
  return text;
}
