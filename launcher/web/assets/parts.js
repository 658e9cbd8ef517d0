// What the pages are built from. Text only ever becomes a text node, never markup.

export function element(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = ["svg", "path", "line", "text", "title", "circle"].includes(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children.flat().filter((child) => child !== null && child !== false));
  return node;
}

// Leaves what has not changed alone, and with it the reader's selection.
export function fill(parent, ...children) {
  const fresh = element("div", {}, ...children).childNodes;
  const old = parent.childNodes;
  if (fresh.length === old.length && [...fresh].every((node, i) => node.isEqualNode(old[i]))) return;
  parent.replaceChildren(...fresh);
}

export async function ask(what, parameters = {}) {
  const response = await fetch(`api/${what}?${new URLSearchParams(parameters)}`).catch(() => {
    throw new Error("The server has ended, or the tunnel to it has. This is what it last showed.");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell ?? "–")));
  return element("table", {}, row("th", headings), rows.map((cells) => row("td", cells)));
}

export function meter(share, text) {
  const bar = element("span");
  bar.style.width = `${Math.round(100 * Math.min(share, 1))}%`;
  return [element("span.meter", {}, bar), text];
}

export const state = (name) => element(`span.state.${name}`, {}, name);
export const jobLink = (name, text = name) => element("a", { href: `#/job/${encodeURIComponent(name)}` }, text);

export const owner = ({ project, cluster }) => (cluster ? `${project} on ${cluster}` : project);
export const notice = (text) => element("div.notice", {}, text);
export const count = (value) => Math.round(value).toLocaleString("en-US");
export const clock = (time) => time.slice(0, 19).replace("T", " ");
export const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);

export function duration(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  const two = (value) => String(Math.floor(value)).padStart(2, "0");
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m${two(whole % 60)}s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)}h${two((whole / 60) % 60)}m`;
  return `${Math.floor(whole / 86400)}d${two((whole / 3600) % 24)}h`;
}

export const between = (from, to) => duration(((to ? Date.parse(to) : Date.now()) - Date.parse(from)) / 1000);

// For one GPU or for several.
export const gpuUse = ({ utilization }) =>
  utilization === null ? null : meter(utilization / 100, `${Math.round(utilization)}%`);
export const gpuMemory = ({ memory_used: used, memory_total: total }) =>
  total ? meter(used / total, `${gibibytes(used)} of ${gibibytes(total)} GiB`) : null;
