// The end of a job's log, or of the lines in it that match.

import { ask, element, fill } from "./parts.js";

const lines = 500;

function marked(text, search) {
  if (!search) return [text];
  const pattern = new RegExp(`(${search.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, i) => (i % 2 ? element("mark", {}, part) : part));
}

export function logs(name, refresh) {
  const source = element("select.push", { "aria-label": "Whose lines" });
  const search = element("input", { type: "search", placeholder: "Search", "aria-label": "Search the log" });
  const summary = element("span.faint");
  const view = element("div.log", { tabindex: 0 });
  const node = element("div.card", {}, element("div.bar", {}, element("h2", {}, "Log"), summary, source, search), view);
  let shown = null;
  let costly = false;
  source.addEventListener("change", refresh);
  search.addEventListener("input", () => {
    clearTimeout(search.timer);
    search.timer = setTimeout(refresh, 300);
  });

  async function update(job) {
    const question = { name, source: source.value, search: search.value, lines };
    const key = () => `${source.value}/${search.value}`;
    const asked = key();
    fill(source, element("option", { value: "" }, "all"), job.log_sources.map((each) => element("option", {}, each)));
    source.value = question.source;
    // Someone who has scrolled up is reading, and a long search is not worth repeating.
    const following = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
    if (asked === shown && (costly || !following || !getSelection().isCollapsed)) return;

    const began = Date.now();
    const answer = await ask("logs", question);
    if (asked !== key()) return;
    costly = question.search !== "" && Date.now() - began > 500;
    shown = asked;
    const found = answer.lines.length;
    summary.textContent = `${found === lines ? "the last " : ""}${found} ${found === 1 ? "line" : "lines"}`;
    if (answer.searched_mib) summary.append(` in the last ${answer.searched_mib} MiB; sgang logs --grep reads it all`);
    fill(view, answer.lines.map((line) => element("div", {},
      element("span.time", { title: line.time }, line.time.slice(11, 19)), " ",
      element("span.source", {}, line.source), " ",
      marked(line.text, question.search))));
    view.scrollTop = view.scrollHeight;
  }
  return { node, update };
}
