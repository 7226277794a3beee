// ---- The curves. With one run, each is a metric. With several, each is a run, and a chart has one metric.
// A point is [step, value], and run.x gives the step's place on the x axis.

const PLOT = { width: 300, height: 160, right: 290, top: 4, bottom: 130 };

function curve(run, metric, place) {
  const points = suffix => run.series[metric + suffix] ?? [];
  const hideKey = `hide.${several ? run.name : metric}`;
  return {
    name: several ? run.shortName : metric,
    style: several ? run.style : lineStyle(place),
    points: points(""),
    average: run.averages[metric],
    band: [...points("_low"), ...points("_high").toReversed()],
    xOf: ([step]) => run.x[step],
    hideKey,
    isShown: !view[hideKey],
    readout: el("span.value.dim"),
  };
}

// Two to six round numbers from `low` to `high`.
function ticks(low, high) {
  const rough = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find(factor => factor * unit >= rough);
  const first = Math.ceil(low / gap);
  const last = Math.floor(high / gap);
  return Array.from({ length: last - first + 1 }, (_, i) => Number(((first + i) * gap).toPrecision(12)));
}

// With all of its digits, or close ticks would read alike.
function tickLabel(x) {
  if (Math.abs(x) < 1000 || Math.abs(x) >= 1e12) return number(x, 12);
  return x.toLocaleString("en", { notation: Math.abs(x) < 1e4 ? "standard" : "compact", maximumSignificantDigits: 12 });
}

// How values map to the plot. It spans all that was logged, so no spike is cut off.
function scalesOf(curves) {
  const values = curves.flatMap(c => [...c.points, ...c.band]).map(([, value]) => value).sort((a, b) => a - b);
  const [lowest, highest] = [values[0] ?? 0, values.at(-1) ?? 1];
  const margin = 0.06 * (highest - lowest || Math.abs(highest) || 1);
  const [low, high] = [lowest - margin, highest + margin];
  const yTicks = ticks(low, high);
  const end = Math.max(1, ...curves.map(c => c.xOf(c.points.at(-1))));
  const left = 8 + 6.5 * Math.max(4, ...yTicks.map(y => tickLabel(y).length));
  return {
    left,
    yTicks,
    xTicks: ticks(0, end).filter(Number.isInteger),
    x: x => left + (PLOT.right - left) * x / end,
    y: y => PLOT.bottom - (PLOT.bottom - PLOT.top) * (y - low) / (high - low),
  };
}

function axes(scales) {
  const label = (x, y, anchor, text) => el("text", { x, y, "text-anchor": anchor }, text);
  const rule = y => el("line", { x1: scales.left, x2: PLOT.right, y1: y, y2: y, stroke: "#8884" });
  return [
    el("g.y", {}, scales.yTicks.map(y => label(scales.left - 5, scales.y(y) + 4, "end", tickLabel(y)))),
    scales.yTicks.map(y => rule(scales.y(y))),
    scales.xTicks.map(x => label(scales.x(x), PLOT.bottom + 13, "middle", tickLabel(x))),
    label((scales.left + PLOT.right) / 2, PLOT.height - 3, "middle", axis),
  ];
}

function dot(c, point, scales, radius) {
  return el("circle", { cx: scales.x(c.xOf(point)), cy: scales.y(point[1]), r: radius, fill: c.style.stroke });
}

// The bands and the faint lines come first, so that they cover no curve.
function shapes(curves, scales) {
  const place = (c, point) => `${scales.x(c.xOf(point)).toFixed(2)},${scales.y(point[1]).toFixed(2)}`;
  const shape = (tag, c, points, style) => el(tag, { points: points.map(p => place(c, p)).join(" "), ...style });
  return [
    curves.map(c => c.band.length > 0 && shape("polygon", c, c.band, { fill: c.style.stroke, opacity: 0.13 })),
    curves.map(c => c.average && shape("polyline", c, c.points, { stroke: c.style.stroke, opacity: 0.28 })),
    curves.map(c => shape("polyline", c, c.average ?? c.points, { "stroke-width": 1.6, ...c.style })),
    curves.map(c => c.points.length < 15 && c.points.map(point => dot(c, point, scales, 2))),
  ];
}

function nearest(items, distance) {
  return items.reduce((best, item) => Math.abs(distance(item)) < Math.abs(distance(best)) ? item : best);
}

function plot(title, curves) {
  const scales = scalesOf(curves);
  const stops = [...new Set(curves.flatMap(c => c.points.map(c.xOf)))].sort((a, b) => a - b);
  const dots = el("g");
  let place = stops.length - 1;

  // Curves have their points at different steps, so each value is given with its own.
  function readAt(newPlace, isMarked = true) {
    if (newPlace === null) return;
    place = newPlace;
    fill(dots);
    for (const c of curves) {
      const point = nearest(c.points, each => c.xOf(each) - stops[place]);
      fill(c.readout, atStep(point));
      if (isMarked) dots.append(dot(c, point, scales, 3.2));
    }
  }
  function readAtPointer(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const x = (event.clientX - box.left) * PLOT.width / box.width;
    if (stops.length) readAt(stops.indexOf(nearest(stops, stop => scales.x(stop) - x)));
  }
  const readLast = () => readAt(stops.length - 1, false);

  readLast();
  return el("svg.plot", {
    viewBox: `0 0 ${PLOT.width} ${PLOT.height}`,
    role: "img",
    "aria-label": title,
    tabindex: 0,
    onpointerdown: readAtPointer,
    onpointermove: readAtPointer,
    onpointerleave: event => event.pointerType === "mouse" && readLast(),  // a finger leaves as soon as it lifts
    onkeydown: event => readAt(placeAfterKey(event, place, stops.length)),
    onblur: readLast,
  }, axes(scales), shapes(curves, scales), dots);
}

function keyLine(title, c) {
  const box = el("input", {
    type: "checkbox",
    id: `show-${title}-${c.hideKey}`,
    checked: c.isShown,
    onchange: () => go({ [c.hideKey]: c.isShown ? "1" : "" }),
  });
  return el("label.key", {}, box, swatch(c.style), el("span.name", {}, c.name), c.readout);
}

function smoothingNote(metrics) {
  const sizes = new Set(metrics.map(metric => windows[metric]).filter(size => size > 1));
  return el("p.dim", {}, `Faint: as logged. Over it: the moving average of ${[...sizes].join(" or ")} values.`);
}

function chart([title, metrics]) {
  const all = runs.flatMap(run => metrics.map((metric, place) => curve(run, metric, place)));
  const curves = all.filter(c => c.points.length);
  return el("div.chart", {},
    el("h3", {}, title),
    plot(title, curves.filter(c => c.isShown)),
    curves.map(c => keyLine(title, c)),
    curves.some(c => c.average) && smoothingNote(metrics),
    curves.some(c => c.band.length) && el("p.dim", {}, "Band: the 95% interval over the problems."));
}

drawWith(["hide"], () => fill($("#charts"), panels.map(chart)));
