// ---- The dialog: the view's `group`, or all that was sampled for the problem in its `follow`

function card(c) {
  const edge = { true: "right", false: "wrong", null: "line" }[c.right];
  const advantage = c.advantage !== null && `advantage ${c.advantage > 0 ? "+" : ""}${number(c.advantage, 3)}`;
  return el("div.card", { style: `--edge: var(--${edge})` },
    facts(verdict(c), `reward ${number(c.reward)}`, advantage, c.times > 1 && `${c.times} times`),
    el("div.dim", {}, facts(
      `${count(c.length, "token")}, ended by ${c.ended}`,
      Object.entries(c.rewards).map(([name, value]) => `${name}: ${number(value)}`),
      Object.entries(c.notes).map(([name, value]) => `${name}: ${value}`))),
    completionText(c));
}

function promptAndAnswer(group) {
  if (!group) return el("p", {}, "This page left these completions out. The note under Samples has more.");
  return [
    el("div.text.prompt", {}, highlighted(group.prompt, "prompts")),
    group.answer !== null && [el("h3", {}, "Gold answer"), el("div.text.prompt", {}, group.answer)],
  ];
}

function drawGroup(group) {
  const about = [`step ${group.step}`, group.split, group.source, `problem ${group.problem}`];
  const isFirst = c => String(c.place) === view.first;  // it is the one that was clicked
  const inOrder = group.completions.toSorted((a, b) => isFirst(b) - isFirst(a));
  fill($("#title"), whose(group.run), about.filter(Boolean).join(" · "));
  fill($("#opened"),
    promptAndAnswer(group),
    el("h3", {}, count(total(inOrder), "completion"), group.dropped && ", dropped by dynamic sampling"),
    list(`cards.${group.id}`, inOrder, card, 64, "div.grid.wide"));
}

// A live run's page may have dropped a group to make room for later steps.
function drawMissingGroup() {
  fill($("#title"), "A group");
  fill($("#opened"), promptAndAnswer(null));
}

// A run's result at each evaluation, whether or not the page had room for the completions.
function resultsOf(run, id) {
  const results = Object.entries(run.problems.find(problem => problem.problem === id)?.results ?? {});
  const chips = results.map(([step, result]) =>
    el("span.result", { style: resultColour(result, 40) }, `step ${step}: ${resultText(result)}`));
  return chips.length > 0 && el("div.facts", {}, several && el("span", {}, swatch(run.style), run.shortName), chips);
}

// A moment is all that one run sampled for the problem at one step, in training or in an evaluation.
function momentsOf(ofProblem) {
  const moments = new Map();
  for (const { run, split, step, completions } of ofProblem.toSorted((a, b) => a.step - b.step)) {
    const id = [run.place, split, step].join("_");
    if (!moments.has(id)) moments.set(id, { id, run, split, step, completions: [] });
    moments.get(id).completions.push(...completions);
  }
  return [...moments.values()];
}

function momentColumn({ id, run, split, step, completions }) {
  const commonestFirst = completions.toSorted((a, b) => b.times - a.times);
  return el("div.moment", {},
    el("h3", {}, whose(run), `step ${step}, ${split}`),
    list(`cards.${id}`, commonestFirst, card, 2));
}

// The evaluations come first, since a problem that is also trained on may have hundreds of steps.
function drawProblem(id, ofProblem) {
  const moments = momentsOf(ofProblem);
  const evaluated = moments.filter(moment => moment.split !== "training");
  const trained = moments.filter(moment => moment.split === "training");
  fill($("#title"), `Problem ${id}, step by step`);
  fill($("#opened"),
    el("p", { id: "results" }, runs.map(run => resultsOf(run, id))),
    promptAndAnswer(ofProblem[0]),
    el("div.grid.wide", {}, evaluated.map(momentColumn)),
    list("cards.training", trained, momentColumn, 12, "div.grid.wide"));
}

function drawOpened() {
  const group = groups.find(each => each.id === view.group);
  const shown = groups.filter(each => view.follow ? each.problem === view.follow : each === group);
  if (view.follow) drawProblem(view.follow, shown);
  else if (group) drawGroup(group);
  else drawMissingGroup();
  $("#shade").hidden = $("#token-key").hidden = !shown.some(each => each.completions.some(c => c.tokens));
  $("#follow").hidden = Boolean(view.follow) || !group;
  $("#follow").onclick = () => go({ follow: group.problem });
  drawTokenKey();
}

// The focus goes to the text and not to a menu, so that PageDown scrolls.
function openOrClose() {
  if (!view.group && !view.follow) return $("dialog").close();
  if (!$("dialog").open) $("dialog").showModal();
  $("#opened").scrollTop = 0;
  $("#opened").focus();
}

function closeDialog() {
  const row = document.getElementById(view.group ? `row-${view.group}-${view.first}` : `problem-${view.follow}`);
  const keys = Object.keys(view).filter(key => ["group", "first", "follow", "cards"].includes(key.split(".")[0]));
  go(Object.fromEntries(keys.map(key => [key, ""])));
  row?.focus();  // after a reload, the browser does not know what opened the dialog
}

$("#close").onclick = $("dialog").oncancel = closeDialog;  // the second is Escape
drawWith(["group", "first", "follow", "cards", "shade", "text", "within"], drawOpened);
drawWith(["group", "follow"], openOrClose);
