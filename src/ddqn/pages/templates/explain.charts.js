"use strict";
// A small SVG plotter. Charts are drawn at their size on the screen, so that their text is as
// legible on a phone as on a desk. Only on paper, where no script runs again, does the viewBox
// scale them. Colours come from class names in the style sheet.

const MARGIN = { left: 42, right: 16, top: 22, bottom: 38 };

function signed(value, digits) {
  const size = Math.abs(value).toFixed(digits);
  if (Number(size) === 0) return size;
  return (value < 0 ? "−" : "+") + size;
}

/** The round numbers from `low` to `high`, at most about `most` of them. */
function roundTicks(low, high, most = 6) {
  const least = (high - low) / most;
  const decade = 10 ** Math.floor(Math.log10(least));
  const step = decade * [1, 2, 5, 10].find((multiple) => multiple * decade >= least);
  const ticks = [];
  for (let count = Math.ceil(low / step); count * step <= high + 1e-9; count++) {
    ticks.push(Number((count * step).toFixed(6)));
  }
  return ticks;
}

/** Call `draw` once `element` has a size, and again whenever that changes. */
function drawToFit(element, draw) {
  new ResizeObserver(draw).observe(element);
}

class Chart {
  /** Replace the content of `element` with empty axes: {range, title, ticks?, format?} each. */
  constructor(element, xAxis, yAxis) {
    const width = element.clientWidth;
    const height = element.clientHeight;
    this.width = Math.max(1, width - MARGIN.left - MARGIN.right);
    this.height = Math.max(1, height - MARGIN.top - MARGIN.bottom);
    const share = (value, [low, high]) => (value - low) / (high - low);
    this.x = (value) => this.width * share(value, xAxis.range);
    this.y = (value) => this.height * (1 - share(value, yAxis.range));

    element.replaceChildren();
    const svg = this.add("svg", { viewBox: `0 0 ${width} ${height}` }, element);
    this.frame = this.add("g", { transform: `translate(${MARGIN.left} ${MARGIN.top})` }, svg);
    this.drawAxes(xAxis, yAxis);
    // A nested <svg> clips whatever leaves the axes.
    this.area = this.add("svg", { width: this.width, height: this.height }, this.frame);
  }

  add(tag, attributes, parent = this.area) {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return parent.appendChild(node);
  }

  drawAxes(xAxis, yAxis) {
    const plain = (value) => String(value).replace("-", "−");
    for (const tick of yAxis.ticks ?? roundTicks(...yAxis.range)) {
      const y = this.y(tick);
      const style = tick === 0 ? "zero" : "grid";
      this.add("line", { x2: this.width, y1: y, y2: y, class: style }, this.frame);
      this.text(-7, y + 4, (yAxis.format ?? plain)(tick), "end");
    }
    for (const tick of xAxis.ticks ?? roundTicks(...xAxis.range)) {
      this.text(this.x(tick), this.height + 17, (xAxis.format ?? plain)(tick));
    }
    this.text(this.width / 2, this.height + 34, xAxis.title);
    this.text(-MARGIN.left, -11, yAxis.title, "start");
  }

  /** Text at a position in pixels from the top left of the axes. */
  text(x, y, words, style = "") {
    this.add("text", { x, y, class: style }, this.frame).textContent = words;
  }

  line(xs, ys, style) {
    const points = xs.map((x, i) => `${this.x(x).toFixed(1)},${this.y(ys[i]).toFixed(1)}`);
    this.add("polyline", { points: points.join(" "), class: `line ${style}` });
  }

  level(value, style) {
    const y = this.y(value);
    this.add("line", { x2: this.width, y1: y, y2: y, class: `line dashed ${style}` });
  }

  /** A bar from 0 to `value`, for an x axis on which neighbouring bars are 1 apart. */
  bar(x, value, style) {
    const width = Math.min(64, 0.72 * (this.x(1) - this.x(0)));
    this.add("rect", {
      x: this.x(x) - width / 2,
      y: this.y(Math.max(0, value)),
      width,
      height: Math.abs(this.y(value) - this.y(0)),
      rx: 2,
      class: `solid ${style}`,
    });
  }

  dot(x, y, radius, style) {
    this.add("circle", { cx: this.x(x), cy: this.y(y), r: radius, class: `solid ${style}` });
  }
}
