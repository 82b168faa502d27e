// Each node's timeline: running jobs, planned starts, reservations and maintenance.

import { h } from "./dom.js";
import {
  formatCount, formatDateTime, formatDuration, getJobUrl, getOriginSite, getSiteColorStyle, sumBy,
} from "./parts.js";

/** The fraction of the timeline's width that is before `now`. */
const PAST_FRACTION = 0.15;
const SPANS_S = [300, 1800, 7200, 21600, 86400, 7 * 86400, 30 * 86400];
/** More bars than this on one node are too thin to distinguish. */
const MAX_BARS_PER_NODE = 128;

/** The shortest of SPANS_S that includes the 90th percentile of running and planned end times. */
export function computeDefaultSpan(nodes, plan, now) {
  const endOffsets = [...nodes.flatMap((node) => node.jobs), ...plan].map((entry) => (Date.parse(entry.end) - now) / 1000).sort((a, b) => a - b);
  const minSpan = endOffsets[Math.floor(endOffsets.length * 0.9)] ?? 3600;
  return SPANS_S.find((span) => span >= minSpan) ?? SPANS_S.at(-1);
}

export function renderAxis(span) {
  const renderTick = (fraction) => h("span", { style: { left: `${100 * (PAST_FRACTION + fraction * (1 - PAST_FRACTION))}%` } }, fraction ? `+${formatDuration(span * fraction)}` : "now");
  return h("div.axis", [0, 1 / 4, 1 / 2, 3 / 4].map(renderTick));
}

export function renderNodeTimeline(node, { plan, reservations, now, span }) {
  const countCpus = (entry) => sumBy(entry.nodes.filter((assignment) => assignment.node === node.name), (assignment) => assignment.ncpus);
  const entries = [
    ...node.jobs.filter((job) => !job.suspended).map((job) => ({ ...job, kind: job.admin_slot ? "admin" : "running", label: job.job, site: getOriginSite(job.job), user: job.account })),
    ...reservations.map((reservation) => ({ ...reservation, kind: "reserved", label: reservation.name ?? reservation.queue, ncpus: countCpus(reservation), user: reservation.owner })),
    ...plan.map((plannedStart) => ({ ...plannedStart, kind: "planned", label: plannedStart.job ?? plannedStart.owner, ncpus: countCpus(plannedStart), site: plannedStart.owner.split("@")[1], user: plannedStart.owner })),
  ].filter((entry) => entry.ncpus > 0).slice(0, MAX_BARS_PER_NODE);
  const getX = (time) => Math.max(0, Math.min(100, 100 * (PAST_FRACTION + ((time - now) / 1000 / span) * (1 - PAST_FRACTION))));
  const getHorizontalStyle = (start, end) => ({ left: `${getX(start)}%`, width: `${getX(end) - getX(start)}%` });
  const renderBar = (entry) => {
    const style = { ...getHorizontalStyle(entry.from, entry.until), bottom: `${100 * entry.bottom}%`, height: `${100 * entry.height}%`, ...(entry.site && getSiteColorStyle(entry.site)) };
    const title = `${entry.label} (${entry.kind}), ${entry.user}, ${formatCount(entry.ncpus, "CPU")}, ${formatDateTime(entry.start)} to ${formatDateTime(entry.end)}`;
    const attributes = { style, title, href: entry.job && getJobUrl(entry.job), tabindex: -1 };
    return getX(entry.until) > getX(entry.from) && h(`a.bar.${entry.kind}`, attributes, entry.height >= 0.24 && entry.label);
  };
  const { from, until } = node.maintenance ?? {};
  const maintenanceBar = from && h("span.bar.maintenance", { style: getHorizontalStyle(Date.parse(from), until ? Date.parse(until) : Infinity), title: `Maintenance from ${formatDateTime(from)}` }, "maintenance");
  return h("div.node-timeline", maintenanceBar, stackEntries(entries, node.ncpus).map(renderBar), h("span.now", { style: { left: `${100 * PAST_FRACTION}%` } }));
}

/** Sets each entry's `height` to its fraction of `ncpus`, and `bottom` to the lowest offset free for its interval. */
function stackEntries(entries, ncpus) {
  const positioned = [];
  for (const entry of entries) {
    const [from, until] = [Date.parse(entry.start), Date.parse(entry.end)];
    const height = entry.kind === "admin" ? 0.1 : Math.min(1, entry.ncpus / ncpus);
    const overlapping = positioned.filter((other) => other.kind !== "admin" && other.from < until && from < other.until).sort((a, b) => a.bottom - b.bottom);
    const minBottom = overlapping.reduce((bottom, other) => (other.bottom < bottom + height - 1e-9 ? Math.max(bottom, other.bottom + other.height) : bottom), 0);
    positioned.push({ ...entry, from, until, height, bottom: entry.kind === "admin" ? 1 : Math.min(minBottom, 1 - height) });
  }
  return positioned;
}
