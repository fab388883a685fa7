// The curves of a training run.

const [CHART_WIDTH, CHART_HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [640, 270, 52, 14, 22, 26];
const MOST_POINTS = 1200;
const { train, validation, layers } = data.metrics;
const everyCurve = [train, validation, ...Object.values(layers)].flatMap(Object.values);
const layerNames = [...new Set(Object.values(layers).flatMap(Object.keys))];
const lastStep = everyCurve.reduce((last, curve) => Math.max(last, curve.at(-1)[0]), 1);

function ticks(low, high) {
  const rough = (high - low) / 7, power = 10 ** Math.floor(Math.log10(rough)), step = power * [1, 2, 5, 10].find((size) => size * power >= rough);
  return range(Math.floor(high / step) - Math.ceil(low / step) + 1, Math.ceil(low / step)).map((at) => at * step);
}

// Each run of points keeps its lowest and its highest, so that no spike is lost.
function thinned(points) {
  const run = Math.ceil((2 * points.length) / MOST_POINTS);
  if (run <= 2) return points;
  return range(Math.ceil(points.length / run)).flatMap((at) => {
    const sorted = points.slice(at * run, (at + 1) * run).sort((a, b) => a[1] - b[1]);
    return [sorted[0], sorted.at(-1)].sort((a, b) => a[0] - b[0]);
  });
}

function chart(title, curves, marks, { log = false, bounds = [] }) {
  const values = curves.flatMap((curve) => curve.points.map(([, value]) => value)).concat(bounds).sort((a, b) => a - b);
  const isLog = log && values[0] > 0 && values.at(-1) > 30 * values[0], warp = isLog ? Math.log10 : (value) => value;
  const margin = 0.04 * (warp(values.at(-1)) - warp(values[0]) || Math.abs(values[0]) || 1), [low, high] = [warp(values[0]) - margin, warp(values.at(-1)) + margin];
  const [width, height] = [CHART_WIDTH - LEFT - RIGHT, CHART_HEIGHT - TOP - BOTTOM];
  const x = (step) => LEFT + (width * step) / lastStep, y = (value) => TOP + (height * (high - warp(value))) / (high - low);
  const levels = isLog ? ticks(low, high).filter(Number.isInteger).map((power) => 10 ** power) : ticks(low, high);
  const dot = svg("circle", { r: 0, fill: theme.ink, "pointer-events": "none" });
  function nearest(event) {
    const at = pointIn(event), away = ([, [step, value]]) => Math.hypot(x(step) - at.x, y(value) - at.y);
    const [name, [step, value]] = curves.flatMap((curve) => curve.points.map((point) => [curve.name, point])).reduce((a, b) => (away(a) < away(b) ? a : b));
    filled(dot, { cx: x(step), cy: y(value), r: 3 }, []);
    return `${name}\n${brief(value)} at step ${step.toLocaleString("en")}`;
  }
  const keyRows = curves.length > 1 ? Math.ceil(curves.length / 4) : 0;
  return figure(CHART_WIDTH, CHART_HEIGHT + 17 * keyRows + 4, title,
    levels.map((level) => [box(LEFT, y(level), width, 1, theme.rule), caption(LEFT - 8, y(level), brief(level), "end")]),
    ticks(0, lastStep).filter(Number.isInteger).map((step) => caption(x(step), TOP + height + 14, step.toLocaleString("en"))),
    marks.map(({ step, name, severity }, at) => {
      const colour = theme[severity] ?? theme.soft, isLate = step > lastStep / 2;
      return [svg("path", { d: `M${x(step)} 2V${TOP + height}`, stroke: colour, "stroke-dasharray": "3 3" }),
        text(x(step) + (isLate ? -5 : 5), 8 + 13 * at, name, isLate ? "end" : "start", { fill: colour, "font-size": 10.5 })];
    }),
    curves.map(({ name, points, colour, bold }, at) => {
      const [left, top] = [LEFT + ((at % 4) * width) / 4, CHART_HEIGHT + 10 + 17 * Math.floor(at / 4)];
      return [
        svg("polyline", { points: points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" "), fill: "none",
          stroke: colour, "stroke-width": bold ? 2.2 : 1.4, "stroke-linejoin": "round" }),
        points.length <= (curves.length <= 2 ? 25 : 1) && points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.6, fill: colour })),
        keyRows > 0 && [box(left, top - 1.5, 12, 3, colour, { rx: 1.5 }), caption(left + 17, top, name, "start")]];
    }),
    dot, box(LEFT, TOP, width, height, "transparent", { "fill-opacity": 0, onpointerout: () => dot.setAttribute("r", 0), ...tipped(nearest) }));
}

// `findings` are the names of those that this chart shows the evidence for.
function chartCard(title, named, findings = [], scale = {}) {
  const marks = data.findings.filter((finding) => findings.includes(finding.name) && finding.step !== null);
  const entries = Object.entries(named ?? {}).filter(([, points]) => points), isByLayer = Object.values(layers).includes(named);
  const curves = entries.map(([name, points]) => {
    const bold = name === "validation" || marks.some((finding) => finding.layer === name);
    const own = isByLayer ? css(blend(["#3bb39a", "#3f8fd2", "#6a55d8", "#b05cc6"], layerNames.indexOf(name) / (layerNames.length - 1))) : theme.accent;
    return { name, bold, colour: bold ? theme.warm : own, points: thinned(points.filter(([, value]) => value !== null && !(scale.log && isByLayer && !value))) };
  }).filter((curve) => curve.points.length);
  if (!curves.length) return null;
  const holder = html("div", { class: "figure" }, chart(title, curves, marks, scale));
  return html("section", { class: "card" }, bar(html("h2", {}, title), exporters(holder, title.toLowerCase().replaceAll(" ", "-"))), holder);
}

const GRADIENTS = ["exploding", "spike", "non-finite"];
filled(document.body, {}, [
  header("Training health"),
  findingsCard(),
  html("div", { class: "columns" },
    chartCard("Loss", { training: train.loss, validation: validation.loss }, ["overfitting", "diverging", "non-finite"], { log: true }),
    Object.entries({ bleu: "BLEU", chrf: "chrF", accuracy: "Accuracy" }).map(([name, title]) => chartCard(title, { [title]: validation[name] }, ["overfitting"])),
    chartCard("Gradient norm by layer", layers.gradient_norm, [...GRADIENTS, "vanishing"], { log: true }),
    chartCard("Update ratio by layer", layers.update_ratio, ["large-updates"], { log: true }),
    chartCard("Attention entropy by layer", layers.attention_entropy, ["collapse"], { bounds: [0, 1] }),
    chartCard("Gradient norm", { "gradient norm": train.gradient_norm }, GRADIENTS, { log: true }),
    chartCard("Learning rate", { rate: train.rate }, [], { bounds: [0] }),
    chartCard("Tokens a second", { "tokens a second": train.tokens_per_second }, [], { bounds: [0] })),
]);
document.body.dataset.ready = "yes";
