// The pages of all jobs and of all nodes.

import {
  ask, between, count, element, fill, gpuMemory, gpuUse, jobLink, meter, notice, owner, state, table,
} from "./parts.js";

export function jobsPage(refresh) {
  const search = element("input.push", { type: "search", placeholder: "Name or state", "aria-label": "Find jobs" });
  const total = element("span.faint");
  const warnings = element("div");
  const list = element("div.card.scroll");
  search.addEventListener("change", refresh);
  search.addEventListener("input", () => {
    clearTimeout(search.timer);
    search.timer = setTimeout(refresh, 200);
  });

  const row = (job) => [
    job.shares_name
      ? element("span", {}, jobLink(job.full_name, job.name), element("span.faint", {}, ` ${owner(job)}`))
      : jobLink(job.name),
    state(job.state),
    job.kind,
    job.total_steps ? meter(job.step / job.total_steps, `${count(job.step)} of ${count(job.total_steps)}`) : null,
    between(job.submitted),
    job.started && between(job.started, job.ended),
    job.restarts,
    job.ranks,
    job.gpus,
    job.reason === job.state.toLowerCase() ? "" : job.reason,
  ];

  async function update() {
    const asked = search.value;
    const answer = await ask("jobs", { search: asked });
    if (asked !== search.value) return;
    const shown = answer.jobs.length;
    total.textContent = shown < answer.total ? `${shown} of ${count(answer.total)}` : shown;
    fill(warnings, answer.warnings.map(notice));
    const headings = ["Name", "State", "Kind", "Step", "Age", "Duration", "Restarts", "Ranks", "GPUs", "Reason"];
    const none = asked ? "No job matches." : "No jobs yet. Start one with sgang submit.";
    fill(list, shown ? table(headings, answer.jobs.map(row)) : element("span.faint", {}, none));
  }
  return { nodes: [element("div.bar", {}, element("h1", {}, "Jobs"), total, search), warnings, list], update };
}

export function nodesPage() {
  const total = element("span.faint");
  const warnings = element("div");
  const list = element("div.card.scroll");

  const slots = ({ allocated, total: all }) =>
    Array.from({ length: Math.min(all, 16) }, (_, i) => element(i < allocated ? "span.slot.taken" : "span.slot"));
  const row = ({ name, state: condition, partitions, cpus, gpus, jobs }) => [
    name,
    condition,
    partitions.join(", "),
    meter(cpus.allocated / Math.max(cpus.total, 1), `${cpus.allocated} of ${cpus.total}`),
    gpus.total ? [...slots(gpus), ` ${gpus.allocated} of ${gpus.total} ${gpus.types.join(", ")}`] : null,
    gpuUse(gpus),
    gpuMemory(gpus),
    jobs.flatMap((job) => [jobLink(job), " "]),
  ];

  async function update() {
    const { nodes, slurm_error: error } = await ask("nodes");
    const sum = (key) => nodes.reduce((all, node) => all + node.gpus[key], 0);
    total.textContent = nodes.length ? `${sum("allocated")} of ${sum("total")} GPUs allocated` : "";
    fill(warnings, error && notice(`Slurm cannot be asked: ${error}`));
    const headings = ["Node", "State", "Partitions", "CPUs", "GPUs", "Your GPUs' use", "Their memory", "Your jobs"];
    fill(list, nodes.length > 0 && table(headings, nodes.map(row)));
  }
  return { nodes: [element("div.bar", {}, element("h1", {}, "Nodes"), total), warnings, list], update };
}
