// Formatters and components shared by all pages.

import { h } from "./dom.js";

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatIdentifier = (name) => name.replaceAll("_", " ");
export const sumBy = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);

export function formatDuration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const index = units.findIndex(([size]) => seconds >= size);
  if (index < 0) return seconds > 0 ? `${Math.max(1, Math.round(seconds * 1000))} ms` : "0 s";
  const [[size, unit], nextUnit] = [units[index], units[index + 1]];
  const remainder = nextUnit && Math.floor((seconds % size) / nextUnit[0]);
  return `${Math.floor(seconds / size)} ${unit}${remainder && seconds < 10 * size ? ` ${remainder} ${nextUnit[1]}` : ""}`;
}

export function formatBytes(count) {
  const power = Math.min(5, Math.floor(Math.log2(count || 1) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export const formatDateTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

/** `now` is the server's time, which may differ from the browser's clock. */
export function renderRelativeTime(time, now) {
  if (!time) return "–";
  const seconds = Math.trunc((Date.parse(time) - now) / 1000);
  const text = seconds === 0 ? "now" : seconds > 0 ? `in ${formatDuration(seconds)}` : `${formatDuration(-seconds)} ago`;
  return h("time", { datetime: time, title: formatDateTime(time) }, text);
}

/** Hashes `site` to a colour, so that it is the same on every page. */
export function getSiteColorStyle(site) {
  const hash = [...site].reduce((hash, character) => (hash * 31 + character.codePointAt(0)) % 8, 0);
  return { "--site-color": `var(--site-${hash})` };
}

export const getOriginSite = (jobId) => jobId.slice(jobId.indexOf(".") + 1);
export const renderSiteName = (site) => h("span.site-name", { style: getSiteColorStyle(site) }, site);
export const getJobUrl = (id) => `#/job/${encodeURIComponent(id)}`;
export const renderJobLink = (id) => h("a.id", { href: getJobUrl(id) }, id);
export const renderBadge = (text, className) => h(`span.badge.${className}`, text);
export const renderEmptyState = (text) => h("p.empty", text);

export function renderJobBadge(job) {
  if (job.unreachable_since) return renderBadge("unreachable", "bad");
  if (job.error) return renderBadge("error", "bad");
  if (job.comment?.startsWith("Can Never Run")) return renderBadge("cannot run", "bad");
  if (job.state !== "finished") {
    return renderBadge(job.state, { running: "good", exiting: "good", queued: "info" }[job.state] ?? "warn");
  }
  if (job.undelivered) return renderBadge("undelivered", "warn");
  if (job.exit_status === null) return renderBadge("never ran", "plain");
  return job.exit_status === 0 ? renderBadge("done", "plain") : renderBadge(`exit ${job.exit_status}`, "bad");
}

export function renderMeter(used, total, text = `${formatNumber(used)} / ${formatNumber(total)}`) {
  const width = `${total ? Math.min(100, (100 * used) / total) : 0}%`;
  return h("span.meter", h("span.track", h("span.fill", { style: { width } })), h("span", text));
}

export const renderCard = (title, ...body) => h("section.card", h("h2", title), body);

export const renderTile = (label, value, note, className = "plain") =>
  h(`div.tile.${className}`, h("span.label", label), h("strong", value), h("span.note", note));

/** `columns` maps each heading to its cell renderer. A heading that ends in # marks a numeric column. */
export function renderTable(items, columns, emptyMessage, getRowAttributes = () => ({})) {
  if (!items.length) return renderEmptyState(emptyMessage);
  const getCellSelector = (tag, heading) => (heading.endsWith("#") ? `${tag}.number` : tag);
  const entries = Object.entries(columns);
  const head = h("tr", entries.map(([heading]) => h(getCellSelector("th", heading), { scope: "col" }, heading.replace("#", ""))));
  const renderRow = (item) => h("tr", getRowAttributes(item), entries.map(([heading, renderCell]) => h(getCellSelector("td", heading), renderCell(item) ?? "–")));
  return h("div.scroll", h("table", h("thead", head), h("tbody", items.map(renderRow))));
}

export const renderDescriptionList = (entries) =>
  h("dl", Object.entries(entries).filter(([, value]) => value || value === 0).map(([name, value]) => [h("dt", name), h("dd", value)]));

/** The current URL fragment with `changes` merged into its query parameters. */
export function buildUrlWithQuery(changes) {
  const [path, search] = location.hash.split("?");
  const query = { ...Object.fromEntries(new URLSearchParams(search)), ...changes };
  return `${path || "#/"}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
}

export const renderOptionLinks = (name, selectedValue, options) =>
  h("nav.choices", { "aria-label": name }, Object.entries(options).map(([label, value]) =>
    h("a", { href: buildUrlWithQuery({ [name]: value, cursor: "" }), "aria-current": value === selectedValue && "true" }, label)));

export function renderSearchBox(name, label, value) {
  const oninput = (event) => location.replace(buildUrlWithQuery({ [name]: event.target.value.trim(), cursor: "" }));
  return h("input", { type: "search", name, value, placeholder: label, "aria-label": label, oninput });
}

export const renderPager = (query, nextCursor) =>
  (query.cursor || nextCursor) &&
  h("nav.pager", { "aria-label": "Pages" },
    query.cursor && h("a.button", { href: buildUrlWithQuery({ cursor: "" }) }, "First page"),
    nextCursor && h("a.button", { href: buildUrlWithQuery({ cursor: nextCursor }) }, "Next page"));
