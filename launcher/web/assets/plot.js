// One figure against the step, with the restarts and checkpoints marked.

import { count, element, fill } from "./parts.js";

const margin = { left: 46, right: 14, top: 8, bottom: 22 };
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });

// Round values that cover low to high.
function ticks(low, high, wanted) {
  const rough = (high - low || Math.abs(high) || 1) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / gap);
  const length = Math.max(Math.ceil(high / gap) - first, 1) + 1;
  return Array.from({ length }, (_, i) => (first + i) * gap);
}

export function plot(title, field, format) {
  const picture = element("svg.plot", { role: "img", "aria-label": `${title} by step` });
  const reading = element("span.faint");
  const keys = [element("span.key.restart.push", {}, "restart"), element("span.key.checkpoint", {}, "checkpoint")];
  const node = element("div.card", {}, element("div.bar", {}, element("h2", {}, title), reading, keys), picture);
  let last = null;
  let pointer = null;

  function draw(job = last) {
    last = job;
    const all = job?.history.points ?? [];
    const points = all.filter((point) => point[field] !== null);
    const { width, height } = picture.getBoundingClientRect();
    if (points.length === 0 || width === 0) return;

    const marks = job.restart_causes.filter(({ step }) => step >= all[0].step);
    const steps = [...all, ...marks].map((point) => point.step);
    const [left, right] = [Math.min(...steps), Math.max(...steps, job.step)];
    const values = points.map((point) => point[field]);
    const levels = ticks(Math.min(0, ...values), Math.max(...values), 4);
    const [floor, ceiling] = [levels[0], levels.at(-1)];
    const base = height - margin.bottom;
    const x = (step) => margin.left + ((step - left) / (right - left || 1)) * (width - margin.left - margin.right);
    const y = (value) => base - ((value - floor) / (ceiling - floor)) * (base - margin.top);

    // The line breaks where the job went back to a checkpoint, and where the value is no number.
    const path = all.map((point, i) => {
      if (point[field] === null) return "";
      const joined = i > 0 && all[i - 1][field] !== null && all[i - 1].step < point.step;
      const place = `${x(point.step).toFixed(1)} ${y(point[field]).toFixed(1)}`;
      return joined ? `L${place}` : `M${place}h0`;
    });
    const distance = (point) => Math.abs(x(point.step) - pointer);
    const near = pointer === null ? null : points.reduce((a, b) => (distance(b) <= distance(a) ? b : a));
    reading.textContent = near ? `${format(near[field])} at step ${count(near.step)}` : "";

    const within = (step) => step >= left && step <= right;
    fill(
      picture,
      levels.flatMap((level) => [
        element("line.grid", { x1: margin.left, x2: width - margin.right, y1: y(level), y2: y(level) }),
        element("text", { x: margin.left - 6, y: y(level) + 4, "text-anchor": "end" }, compact.format(level)),
      ]),
      ticks(left, right, width / 90)
        .filter((step) => within(step) && Number.isInteger(step))
        .map((step) => element("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, compact.format(step))),
      element("path.curve", { d: path.join("") }),
      job.history.checkpoints.filter(within).map((step) =>
        element("path.checkpoint", { d: `M${x(step)} ${base - 7}l4 7h-8z` },
          element("title", {}, `checkpoint of step ${count(step)}`))),
      marks.map(({ step, kind, cause }) =>
        element("line.restart", { x1: x(step), x2: x(step), y1: margin.top, y2: base },
          element("title", {}, `${kind} at step ${count(step)}: ${cause}`))),
      near && element("circle.cursor", { cx: x(near.step), cy: y(near[field]), r: 3.5 }),
    );
  }

  picture.addEventListener("pointermove", (event) => {
    pointer = event.clientX - picture.getBoundingClientRect().left;
    draw();
  });
  picture.addEventListener("pointerleave", () => {
    pointer = null;
    draw();
  });
  return { node, draw };
}
