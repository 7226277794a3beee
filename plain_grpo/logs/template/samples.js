// ---- Finding completions. One that was sampled several times in its group is there once, with its `times`.

const groups = runs.flatMap(run => run.groups);
const completions = groups.flatMap(group => group.completions);
for (const run of runs) {
  for (const group of run.groups) {
    group.run = run;
    group.id = [run.place, group.split, group.step, group.group].join("_");  // a live run's next page has it too
    group.completions.forEach((c, place) => Object.assign(c, { group, place, text: c.text ?? c.tokens.join("") }));
  }
}

const ORDERS = {
  "latest step": c => -c.group.step,
  "earliest step": c => c.group.step,
  "highest reward": c => -(c.reward ?? -1e300),
  "lowest reward": c => c.reward ?? 1e300,
  "longest": c => -c.length,
  "shortest": c => c.length,
};

function total(some) {
  return some.reduce((sum, c) => sum + c.times, 0);
}

function verdict(c) {
  if (c.right === null) return null;
  return c.right ? el("span.right", {}, "right") : el("span.wrong", {}, "wrong");
}

// The [start, end] of each place where `text` has what is searched for. `kind` is "completions" or "prompts".
function matchesIn(text, kind) {
  if (!view.text || view.within !== kind) return [];
  const literally = new RegExp(view.text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  return [...text.matchAll(literally)].map(match => [match.index, match.index + match[0].length]);
}

function highlighted(text, kind) {
  const pieces = [];
  let done = 0;
  for (const [start, end] of matchesIn(text, kind)) {
    pieces.push(text.slice(done, start), el("mark", {}, text.slice(start, end)));
    done = end;
  }
  return [...pieces, text.slice(done)];
}

// What stands around the first match. Without one, it is `otherwise`.
function excerpt(text, kind, otherwise) {
  const [match] = matchesIn(text, kind);
  if (!match) return otherwise;
  const start = Math.max(0, match[0] - 50);
  const end = match[1] + 100;
  return [start > 0 && "… ", highlighted(text.slice(start, end), kind), end < text.length && " …"];
}

function passesFilters(c) {
  const { run, split, source, step, problem, prompt } = c.group;
  const facets = { run: run.name, split, source, right: c.right, finished: c.finished };
  if (Object.entries(facets).some(([key, value]) => view[key] && view[key] !== String(value))) return false;
  if (step < Number(view.from) || (view.to && step > Number(view.to))) return false;
  if (!view.text || view.text === problem) return true;
  return matchesIn(c.text, "completions").length + matchesIn(prompt, "prompts").length > 0;
}

function completionRow(c) {
  const { id, run, step, split, prompt, question } = c.group;
  const ends = c.text.length > 170 ? `${c.text.slice(0, 70)} … ${c.text.slice(-90)}` : c.text;
  return el("button.row", { id: `row-${id}-${c.place}`, onclick: () => go({ group: id, first: c.place }) },
    el("div", {},
      facts(verdict(c), `reward ${number(c.reward)}`, !c.finished && "truncated", c.times > 1 && `${c.times} times`),
      el("div.dim", {}, whose(run), `step ${step}, ${split}, ${count(c.length, "token")}`)),
    el("div.excerpt.dim", {}, excerpt(prompt, "prompts", question)),
    el("div.excerpt", {}, excerpt(c.text, "completions", ends)));
}

function drawCompletions() {
  const rank = ORDERS[view.order];
  const found = completions.filter(passesFilters).sort((a, b) => rank(a) - rank(b));
  const summary = count(total(found), "completion") + (found.length ? ". Click one to open its group." : ".");
  fill($("#matches"), runs.some(run => run.logged) ? summary : "No completions were logged.");
  fill($("#completions"), list("completions", found, completionRow, 12));
}

function noteOnLeftOut(run) {
  const here = total(run.groups.flatMap(group => group.completions));
  return here < run.logged && el("p.note", {},
    whose(run),
    `This page holds ${number(here)} of the ${number(run.logged)} logged completions. `,
    "The rest are in the run's samples.jsonl and eval_samples.jsonl. For a page of some steps, run ",
    el("code", {}, `grpo-plot ${run.name} --output part.html --steps FIRST LAST`),
    ", or name problems with ", el("code", {}, "--problems ID"), ".");
}

function addChoices(name, values) {
  const select = $("#filters").elements[name];
  const distinct = [...new Set(values)].filter(value => value !== null);
  select.append(...distinct.map(value => el("option", { value }, value)));
  select.parentElement.hidden = distinct.length < 2;
}

addChoices("run", runs.map(run => run.name));
addChoices("split", groups.map(group => group.split));
addChoices("source", groups.map(group => group.source));
addChoices("order", Object.keys(ORDERS));
fill($("#left-out"), runs.map(noteOnLeftOut));
drawWith(["completions", ...[...$("#filters").elements].map(control => control.name)], drawCompletions);
