// A page is its nodes and a function that brings them up to date.

import { jobPage } from "./job.js";
import { jobsPage, nodesPage } from "./lists.js";
import { ask } from "./parts.js";

const interval = 2000;
const trouble = document.getElementById("trouble");
let only; // the one job of `sgang logviewer`, or null; undefined until the server has said
let page = null;
let timer = 0;

function open() {
  const [, kind, name] = location.hash.split("/");
  const job = only ?? (kind === "job" && name ? name.replace("%2F", "/") : null);
  const section = kind === "nodes" ? "Nodes" : "Jobs";
  page = job ? jobPage(job, refresh) : section === "Nodes" ? nodesPage() : jobsPage(refresh);
  document.title = `${job ?? section} · sgang`;
  document.querySelector("main").replaceChildren(...page.nodes);
  document.querySelector("nav").hidden = only !== null;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.textContent === section ? "page" : null;
  }
}

// A tab that is hidden asks nothing, so that a forgotten one lets the server end.
async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  try {
    if (only === undefined) only = (await ask("jobs")).only;
    if (!page) open();
    await page.update();
    trouble.hidden = true;
  } catch (error) {
    trouble.textContent = error.message;
    trouble.hidden = false;
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, interval);
}

addEventListener("hashchange", () => {
  page = null;
  refresh();
});
addEventListener("resize", () => page?.redraw?.());
document.addEventListener("visibilitychange", refresh);
refresh();
