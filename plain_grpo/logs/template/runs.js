// ---- The runs: how far each has come, its warnings and its settings

const { runs, panels, windows, axis } = JSON.parse($("#data").textContent);
const several = runs.length > 1;
const COLOURS = 8;  // --curve-0 and so on, in style.css
const DASHES = ["none", "6 3", "1.5 2.5", "8 2.5 1.5 2.5", "12 4"];

// Dashes too, so that a curve shows through one that covers it.
function lineStyle(place) {
  return { stroke: `var(--curve-${place % COLOURS})`, "stroke-dasharray": DASHES[place % DASHES.length] };
}

function swatch(style) {
  return el("svg.swatch", {}, el("line", { x2: 22, y1: 4, y2: 4, "stroke-width": 2, ...style }));
}

function lastFolder(run) {
  return run.name.split(/[\\/]/).at(-1);
}

runs.forEach((run, place) => {
  const hasNamesake = runs.some(other => other !== run && lastFolder(other) === lastFolder(run));
  run.place = place;
  run.style = lineStyle(place);
  run.shortName = hasNamesake ? run.name : lastFolder(run);
});

// Among several runs, the start of a line that is about one of them.
function whose(run) {
  return several && [swatch(run.style), `${run.shortName} · `];
}

function progress({ reached, settings }) {
  const steps = Number(settings.max_steps);  // NaN if there is no such limit
  const tokens = Number(settings.max_tokens);
  if (!steps || reached.step >= steps || reached.total_tokens >= tokens) return count(reached.step, "step");
  const endsByTokens = steps >= tokens;  // every step samples a token, so it never comes to its last step
  return el("strong", {},
    `step ${number(reached.step)}`,
    !endsByTokens && ` of ${number(steps)}`,
    tokens > 0 && `, ${number(reached.total_tokens)} of ${count(tokens, "token")}`);
}

function atStep([step, value]) {
  return `${number(value)} at step ${number(step)}`;
}

function headline(run) {
  const accuracy = run.series["eval/accuracy"] ?? [];
  const ends = accuracy.length > 1 ? [accuracy[0], accuracy.at(-1)] : accuracy;
  const { model, data, task } = run.settings;
  return [
    el("h1", {}, several && swatch(run.style), run.name),
    facts(
      run.difference && el("strong", {}, run.difference),
      progress(run),
      ends.length > 0 && `held-out accuracy ${ends.map(atStep).join(" → ")}`,
      el("span.dim", {}, model === "null" ? "a new model" : model),
      el("span.dim", {}, data && data !== "null" ? data : task)),
  ];
}

function warningsOf(run) {
  if (!run.warnings) return el("p.dim", {}, whose(run), "The release that made this run did not keep its warnings.");
  return run.warnings.map(warning => el("p.note", {}, whose(run), `Warning: ${warning.text}`));
}

const settingNames = [...new Set(runs.flatMap(run => Object.keys(run.settings)))].sort();
const differing = settingNames.filter(name => runs.some(run => run.settings[name] !== runs[0].settings[name]));

function noteOnCodeAndData() {
  const names = differing.filter(name => name.startsWith("code/") || name.startsWith("fingerprint/"));
  return names.length > 0 && el("p.note", {}, `These runs differ in their code or their data: ${names.join(", ")}.`);
}

function settingsTable(names) {
  const cell = (run, name) => el("td", {}, run.settings[name] ?? "not recorded");
  return el("table", {},
    several && el("tr", {}, el("th"), runs.map(run => el("th", {}, swatch(run.style), run.shortName))),
    names.map(name => el("tr", {}, el("th", {}, name), runs.map(run => cell(run, name)))));
}

function drawSettings() {
  function toggle(event) {
    event.preventDefault();
    go({ settings: view.settings ? "" : "all" }, { replace: true });
  }
  fill($("#tables"),
    several && [el("h3", {}, differing.length ? "Those that differ" : "None differ"), settingsTable(differing)],
    el("details", { open: Boolean(view.settings) },
      el("summary", { id: "all-settings", onclick: toggle }, `All ${settingNames.length} settings`),
      settingsTable(settingNames)));
}

document.title = runs.map(run => run.name).join(", ");
fill($("#about"), runs.map(headline));
fill($("#warnings"), noteOnCodeAndData(), runs.map(warningsOf));
if (!$("#warnings").hasChildNodes()) fill($("#warnings"), el("p.dim", {}, "There were no warnings."));
drawWith(["settings"], drawSettings);
