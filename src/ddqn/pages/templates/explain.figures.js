"use strict";
// The charts of the three experiments that the package computed, from DATA.

function plotByActions(element) {
  const { actions, exact, max, double } = DATA.byActions;
  const places = actions.map((_, place) => place);
  const roomy = element.clientWidth > 400;
  const chart = new Chart(
    element,
    {
      range: [-0.6, actions.length - 0.4],
      ticks: places.filter((place) => roomy || place % 2 === 1),
      format: (place) => actions[place].toLocaleString("en"),
      title: "actions",
    },
    { range: [-0.25, 1.08 * Math.max(...max)], title: "mean error" },
  );
  for (const place of places) {
    chart.bar(place, max[place], "max");
    chart.dot(place, double[place], 5.5, "double ringed");
  }
  chart.line(places, exact, "dashed truth");
}

function plotFit(element, { states, truth, estimates, maxError, doubleError }) {
  const stateAxis = { range: [states[0], states.at(-1)], title: "state" };
  const max = truth.map((value, index) => value + maxError[index]);
  const highest = 1.1 * Math.max(...max, ...truth);
  // A few fits plunge so far that showing all of them would flatten everything else.
  const lowest = Math.max(-highest, 1.1 * Math.min(...estimates.flat()));
  const valueAxis = { range: [lowest, highest], title: "value" };
  const values = new Chart(element.querySelector(".values"), stateAxis, valueAxis);
  for (const estimate of estimates) values.line(states, estimate, "thin faint");
  values.line(states, truth, "truth");
  values.line(states, max, "max");

  const both = [...maxError, ...doubleError];
  const errorAxis = { range: [1.1 * Math.min(...both), 1.1 * Math.max(...both)], title: "error" };
  const errors = new Chart(element.querySelector(".errors"), stateAxis, errorAxis);
  errors.line(states, doubleError, "double");
  errors.line(states, maxError, "max");
}

function plotLeft(element) {
  const { single, double } = DATA.left;
  const episodes = single.map((_, index) => index + 1);
  const chart = new Chart(
    element,
    { range: [0, episodes.length], title: "episode" },
    {
      range: [0, 1],
      ticks: [0, 0.25, 0.5, 0.75, 1],
      format: (share) => `${100 * share}%`,
      title: "runs that go left",
    },
  );
  chart.level(Number(element.dataset.best), "truth");
  chart.line(episodes, single, "max");
  chart.line(episodes, double, "double");
}

for (const [id, plot] of [["by-actions-chart", plotByActions], ["left-chart", plotLeft]]) {
  const element = document.getElementById(id);
  drawToFit(element, () => plot(element));
}
document.querySelectorAll(".fit").forEach((element, row) => {
  drawToFit(element, () => plotFit(element, DATA.fits[row]));
});
