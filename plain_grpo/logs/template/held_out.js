// ---- Held-out problems that were gained and lost between two evaluations, of one run or of two.
// A problem's `results` has [right, judged] for each step at which it was evaluated.

const evaluations = runs.flatMap(run => {
  const steps = new Set(run.problems.flatMap(problem => Object.keys(problem.results)));
  return [...steps].sort((a, b) => a - b).map(step => ({ run, step, id: `${run.place}_${step}` }));
});

function share([right, judged]) {
  return right / judged;
}

function resultText([right, judged]) {
  if (judged === 1) return right ? "right" : "wrong";
  return `${number(right)} of ${number(judged)} right`;
}

// `strength` is how green a result is that is all right, in percent.
function resultColour(result, strength) {
  return `background: color-mix(in srgb, var(--right) ${strength * share(result)}%, var(--line))`;
}

// The problems that both evaluations have, with the largest changes first.
function changesBetween(before, after) {
  const earlier = new Map(before.run.problems.map(problem => [problem.problem, problem.results[before.step]]));
  return after.run.problems
    .map(problem => ({ ...problem, was: earlier.get(problem.problem), now: problem.results[after.step] }))
    .filter(({ was, now }) => was && now)
    .map(problem => ({ ...problem, change: share(problem.now) - share(problem.was) }))
    .sort((a, b) => Math.abs(b.change) - Math.abs(a.change));
}

function problemRow({ problem, question, results, was, now }) {
  const bars = Object.values(results).map(result => el("span", { style: resultColour(result, 100) }));
  return el("button.row.problem", { id: `problem-${problem}`, onclick: () => go({ follow: problem }) },
    el("div.excerpt", {}, question),
    facts(el("span.change.dim", {}, `${resultText(was)} → ${resultText(now)}`), el("div.strip", {}, bars)));
}

function changesColumn(title, problems) {
  const key = title.toLowerCase();
  return el("div", { id: key },
    el("h3", {}, `${title}: ${number(problems.length)}`),
    list(key, problems, problemRow, 8));
}

function drawChanges() {
  const before = evaluations.find(evaluation => evaluation.id === view.before);
  const after = evaluations.find(evaluation => evaluation.id === view.after);
  const changes = changesBetween(before, after);
  const leftOut = Math.max(before.run.problems_left_out, after.run.problems_left_out);
  const ofRun = several ? ` of ${after.run.shortName}` : "";
  fill($("#changes"),
    el("p.dim", {}, `Each bar is one evaluation${ofRun}, and green is right. Click a problem to read its answers.`),
    leftOut > 0 && el("p.note", {}, `${count(leftOut, "problem")} did not fit here. They are in eval_samples.jsonl.`),
    el("div.grid.wide", {},
      changesColumn("Gained", changes.filter(problem => problem.change > 0)),
      changesColumn("Lost", changes.filter(problem => problem.change < 0)),
      changesColumn("Unchanged", changes.filter(problem => problem.change === 0))));
}

function addEvaluations(name, byDefault) {
  fill($("#between").elements[name], evaluations.map(evaluation => {
    const label = `${several ? `${evaluation.run.shortName}, ` : ""}step ${evaluation.step}`;
    return el("option", { value: evaluation.id, selected: evaluation === byDefault }, label);
  }));
}

if (evaluations.length) {
  // One run's start is set against its end. Of several, the first one's end is set against the last one's.
  const [first, last] = [evaluations[0], evaluations.at(-1)];
  addEvaluations("before", first.run === last.run ? first : evaluations.findLast(each => each.run === first.run));
  addEvaluations("after", last);
  drawWith(["before", "after", "gained", "lost", "unchanged"], drawChanges);
} else {
  $("#between").hidden = true;
  fill($("#changes"), el("p.dim", {}, "This page has no evaluation with right and wrong answers."));
}
