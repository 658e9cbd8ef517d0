// The page of one job.

import { logs } from "./logs.js";
import {
  ask, between, clock, count, duration, element, fill, gpuMemory, gpuUse, notice, owner, state, table,
} from "./parts.js";
import { plot } from "./plot.js";

const firstLine = (text) => text.split("\n")[0];
const percent = (share, digits) => `${(100 * share).toFixed(digits)}%`;
const speed = (rate) => (rate < 100 ? String(Number(rate.toPrecision(3))) : count(rate));

function tiles(job) {
  const { loss, accuracy, samples_per_second: rate, steps_per_second: pace } = job.metrics;
  const restarts = [job.rescues && `${job.rescues} rescued`, job.replacements && `and ${job.replacements} replaced`];
  const tile = (label, value, text, unit = "") =>
    value !== null &&
    element("div", {}, element("span.faint", {}, label), element("b", {}, text(value), " ", element("small", {}, unit)));
  return [
    tile("Step", job.total_steps === null ? null : job.step, count, job.total_steps ? `of ${count(job.total_steps)}` : ""),
    tile("Loss", loss, (value) => value.toFixed(4)),
    tile("Accuracy", accuracy, (value) => percent(value, 2)),
    tile("Throughput", rate ?? pace, speed, rate === null ? "steps/s" : "samples/s"),
    tile("Time left", job.seconds_left, duration),
    tile("Useful steps", job.useful_share, (value) => percent(value, 0), `of ${duration(job.allocated_seconds)}`),
    tile("Duration", job.useful_share === null ? job.started : null, (started) => between(started, job.ended)),
    tile("Restarts", job.restarts, count, restarts.filter(Boolean).join(" ")),
    tile("GPUs", job.gpus.requested ? job.gpus.allocated : null, count, `of ${job.gpus.requested}`),
    tile("Exit status", job.state === "Failed" ? job.exit_code : null, String),
  ];
}

function explanation({ waiting, failure, reason, state: name }) {
  if (waiting) {
    const start = waiting.expected_start ? ` It may start at ${clock(waiting.expected_start)} UTC.` : "";
    return notice(`${waiting.reason}${waiting.meaning ? `: ${waiting.meaning}` : ""}.${start}`);
  }
  if (!failure) return reason !== "" && reason !== name.toLowerCase() && notice(reason);
  const memory = { host: "Out of memory on the node. ", gpu: "Out of memory on the GPU. " }[failure.out_of_memory];
  const lines = failure.last_lines.length > 0 ? failure.last_lines : reason.split("\n").slice(1);
  return element("div.notice.bad", {}, element("b", {}, memory ?? ""), firstLine(reason),
    lines.length > 0 && element("pre", {}, lines.join("\n")));
}

const unsent = (data) =>
  data && notice([`Not copied back to its bucket: ${data.directories.join(" and ")}. `,
    element("code", {}, data.command), " sends it."]);

function tensorboard(board) {
  if (!board?.url) return board?.error ? notice(`There is no TensorBoard: ${board.error}`) : null;
  return notice(["TensorBoard: run ", element("code", {}, board.ssh), " and ",
    element("a", { href: board.local_url, target: "_blank" }, "open it"), "."]);
}

export function jobPage(name, refresh) {
  const heading = element("div.bar");
  const notices = element("div");
  const figures = element("div.card.tiles");
  const plots = [plot("Loss", "loss", (value) => value.toFixed(4)), plot("Samples a second", "samples_per_second", speed)];
  const pictures = element("div.pair", { hidden: "" }, plots.map((each) => each.node));
  const [ranks, eventList, gpus] = [0, 1, 2].map(() => element("div.scroll"));
  const card = (title, content) => element("div.card", {}, element("h2", {}, title), content);
  const gpuCard = card("GPUs", gpus);
  gpuCard.hidden = true;
  const log = logs(name, refresh);

  async function update() {
    const job = await ask("job", { name });
    const slurm = job.slurm_jobs.length ? ` · Slurm job ${job.slurm_jobs.slice(-4).join(", ")}` : "";
    fill(heading, element("h1", {}, job.name), state(job.state),
      element("span.faint.push", {}, `${job.kind} of ${owner(job)}${slurm} · submitted ${clock(job.submitted)} UTC`));
    fill(notices, explanation(job), unsent(job.unsent_data), tensorboard(job.tensorboard));
    fill(figures, tiles(job));
    pictures.hidden = job.history.points.length === 0;
    for (const each of plots) each.draw(job);
    fill(ranks, table(["Rank", "Node", "Process", "Transport", "State"], job.ranks.map((rank) =>
      [`${rank.role}-${rank.index}`, rank.node, rank.pid, rank.transport, state(rank.state)])));
    fill(eventList, table(["Time (UTC)", "Event"], job.events.toReversed().map((event) =>
      [clock(event.time), firstLine(event.text)])));
    gpuCard.hidden = job.gpus.devices.length === 0;
    fill(gpus, table(["Node", "GPU", "Use", "Memory"], job.gpus.devices.map((gpu) =>
      [gpu.node, gpu.name, gpuUse(gpu), gpuMemory(gpu)])));
    await log.update(job);
  }
  const details = element("div.pair", {}, card("Ranks", ranks), card("Events", eventList));
  return {
    nodes: [heading, notices, figures, pictures, details, gpuCard, log.node],
    update,
    redraw: () => plots.forEach((each) => each.draw()),
  };
}
