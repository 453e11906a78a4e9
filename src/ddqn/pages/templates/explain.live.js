"use strict";
// The live experiment. Every action is worth 0, so an estimate is nothing but its noise.

const DISCOUNT = 0.99;
const MANY = 1000;
const MOST_PLAYED = 1e6; // by then the means have stopped moving, so playing pauses
const PLAY_PAUSE_MS = 140;

// Each noise at c = 1. `reach` is the size that few samples or none exceed.
const NOISES = {
  uniform: {
    sample: () => 2 * Math.random() - 1,
    meanOfMax: (n) => (n - 1) / (n + 1),
    formula: "c(n−1)/(n+1)",
    hint: "Anywhere from −c to c.",
    reach: 1,
  },
  normal: {
    // The Box-Muller transform.
    sample: () =>
      Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random()),
    meanOfMax: (n) => DATA.normalMax[n],
    formula: "E[max]",
    hint: "With standard deviation c.",
    reach: 3,
  },
};

class Experiment {
  constructor(actions, noise, size, correlation) {
    Object.assign(this, { actions, noise, size, correlation });
    const bias = size * noise.meanOfMax(actions);
    this.exact = { max: bias, double: correlation * bias };
    this.mean = { max: 0, double: 0 };
    this.draws = 0;
    this.latest = null;
    this.history = [];
  }

  draw() {
    const sample = () => this.size * this.noise.sample();
    const first = Array.from({ length: this.actions }, sample);
    // Repeating with probability rho gives correlation rho and, unlike a weighted sum of two
    // samples, leaves uniform noise uniform.
    const second = first.map((value) => (Math.random() < this.correlation ? value : sample()));
    const pick = first.indexOf(Math.max(...first));
    this.latest = { first, second, pick };

    this.draws += 1;
    this.mean.max += (first[pick] - this.mean.max) / this.draws;
    this.mean.double += (second[pick] - this.mean.double) / this.draws;
    // The axis is logarithmic, so one point for each 1% more draws is all that it can show.
    if (this.draws >= 1.01 * (this.history.at(-1)?.draws ?? 0)) this.history.push(this.now());
  }

  now() {
    return { draws: this.draws, ...this.mean };
  }
}

const byId = (id) => document.getElementById(id);
let experiment;
let playTimer = null;

function plotDraw() {
  const { actions, noise, size, latest } = experiment;
  const sizes = latest ? [...latest.first, ...latest.second].map(Math.abs) : [];
  // The axis follows c in whole steps only, so that more noise looks like more.
  const reach = 1.12 * Math.ceil(Math.max(1, Math.ceil(size) * noise.reach, ...sizes));
  const numbers = Array.from({ length: actions }, (_, index) => index + 1);
  const ticks = numbers.filter((number) => number % Math.ceil(actions / 10) === 0);
  const chart = new Chart(
    byId("draw-chart"),
    { range: [0.4, actions + 0.6], ticks, title: "action" },
    { range: [-reach, reach], title: "estimate" },
  );
  if (!latest) return;
  const { first, second, pick } = latest;
  first.forEach((value, index) => chart.bar(index + 1, value, index === pick ? "max" : "faint"));
  second.forEach((value, index) => {
    if (index !== pick) chart.dot(index + 1, value, 2.5, "double passed-over");
  });
  chart.dot(pick + 1, second[pick], 6.5, "double ringed");
  chart.text(chart.x(pick + 1), chart.y(Math.max(0, first[pick], second[pick])) - 10, "▼", "max");
}

function plotMeans() {
  const { draws, mean, exact, history, noise, correlation } = experiment;
  const decades = Math.max(2, Math.ceil(Math.log10(1.1 * draws)));
  const top = Math.max(1.2, 1.5 * exact.max, 1.1 * mean.max, 1.1 * mean.double);
  const bottom = Math.min(-0.6 * top, 1.1 * mean.max, 1.1 * mean.double);
  const chart = new Chart(
    byId("means-chart"),
    {
      range: [-0.06, decades],
      ticks: Array.from({ length: decades + 1 }, (_, power) => power),
      format: (power) => (10 ** power).toLocaleString("en", { notation: "compact" }),
      title: "draws",
    },
    { range: [bottom, top], title: "mean" },
  );
  const points = draws ? [...history, experiment.now()] : [];
  const powers = points.map((point) => Math.log10(point.draws));
  for (const estimator of ["double", "max"]) {
    const means = points.map((point) => point[estimator]);
    chart.level(exact[estimator], estimator);
    chart.line(powers, means, estimator);
    if (draws) chart.dot(powers.at(-1), means.at(-1), 4, estimator);
  }
  // One label goes above its line and one below, so that they stay apart when the lines meet.
  const maxLabel = `${noise.formula} = ${exact.max.toFixed(3)}`;
  const doubleLabel = correlation ? `ρ · ${noise.formula} = ${exact.double.toFixed(3)}` : "0";
  chart.text(chart.width, chart.y(exact.max) - 9, maxLabel, "end label max");
  chart.text(chart.width, chart.y(exact.double) + 18, doubleLabel, "end label double");
}

function describeDraw() {
  if (!experiment.latest) return "Nothing is drawn yet. Press Play, or draw one.";
  const { first, second, pick } = experiment.latest;
  return (
    `Action ${pick + 1} looks best, at ${signed(first[pick], 2)}. ` +
    `Its second estimate is ${signed(second[pick], 2)}.`
  );
}

function show() {
  const { draws, mean, exact } = experiment;
  byId("draws").textContent = draws.toLocaleString("en");
  byId("draw-words").textContent = describeDraw();
  for (const estimator of ["max", "double"]) {
    byId(`${estimator}-mean`).textContent = draws ? signed(mean[estimator], 3) : "–";
    byId(`${estimator}-exact`).textContent = signed(exact[estimator], 3);
    byId(`${estimator}-compounded`).textContent = signed(exact[estimator] / (1 - DISCOUNT), 1);
  }
  plotDraw();
  plotMeans();
}

/** Tell a screen reader the result. Playing does not, or it would never stop talking. */
function announce() {
  const { draws, mean } = experiment;
  const means = `Mean of the max ${signed(mean.max, 2)}, double ${signed(mean.double, 2)}.`;
  byId("announcement").textContent = `${describeDraw()} ${draws ? means : ""}`;
}

function drawAndShow(count) {
  for (let drawn = 0; drawn < count; drawn++) experiment.draw();
  show();
}

/** Begin again with the settings on the page: draws under other settings have other means. */
function restart(draws) {
  const noise = NOISES[byId("settings").elements.shape.value];
  const value = (id) => byId(id).valueAsNumber;
  experiment = new Experiment(value("actions"), noise, value("noise"), value("correlation"));
  byId("actions-value").textContent = experiment.actions;
  byId("noise-value").textContent = experiment.size.toFixed(1);
  byId("correlation-value").textContent = experiment.correlation.toFixed(2);
  byId("shape-hint").textContent = noise.hint;
  drawAndShow(draws);
}

function play() {
  if (experiment.draws >= MOST_PLAYED) restart(0);
  byId("play").textContent = "Pause";
  playTimer = setInterval(() => {
    // Single draws at first, to be followed by eye; then a steady pace along the logarithmic axis.
    drawAndShow(Math.min(5 * MANY, Math.ceil((experiment.draws + 1) / 10)));
    if (experiment.draws >= MOST_PLAYED) pause();
  }, PLAY_PAUSE_MS);
}

function pause() {
  clearInterval(playTimer);
  playTimer = null;
  byId("play").textContent = "Play";
  announce();
}

function drawByHand(count) {
  drawAndShow(count);
  pause();
}

byId("settings").addEventListener("input", () => restart(1));
byId("settings").addEventListener("submit", (event) => event.preventDefault());
byId("play").addEventListener("click", () => (playTimer === null ? play() : pause()));
byId("draw-one").addEventListener("click", () => drawByHand(1));
byId("draw-many").addEventListener("click", () => drawByHand(MANY));
byId("reset").addEventListener("click", () => {
  restart(0);
  pause();
});
restart(1);
drawToFit(byId("means-chart"), show);
