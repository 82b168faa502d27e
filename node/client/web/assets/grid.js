// The grid page: this site's view of the federation.

import { getJson } from "./api.js";
import { h } from "./dom.js";
import {
  formatCount, formatDuration, formatNumber, getSiteColorStyle, renderBadge, renderCard, renderMeter,
  renderRelativeTime, renderSiteName, renderTable, renderTile, sumBy,
} from "./parts.js";

export const title = "Grid";
/** A site whose `record_age_s` exceeds this is stale. */
const MAX_RECORD_AGE_S = 60;
/** Beyond this many sites the map draws only the links that carry jobs. */
const MAX_SITES_WITH_ALL_LINKS = 12;

export const loadData = () => Promise.all([getJson("/sites"), getJson("/queues")]);

const isStale = (site) => site.link === "unreachable" || site.record_age_s === null || site.record_age_s > MAX_RECORD_AGE_S;
const getRowAttributes = (site) => ({ class: isStale(site) && "stale" });

/** Job counts by origin and executor. Flows that involve the local site use local state, the others gossip. */
function computeFlows(sites) {
  const localSite = sites[0].name;
  const gossipedFlows = sites.flatMap((site) => site.links.map((link) => ({ from: link.site, to: site.name, jobs: link.lent, stale: isStale(site) })));
  const localFlows = sites.slice(1).flatMap((site) => [
    { from: localSite, to: site.name, jobs: site.borrowed, stale: isStale(site) },
    { from: site.name, to: localSite, jobs: site.lent, stale: false },
  ]);
  return [...localFlows, ...gossipedFlows.filter((flow) => flow.from !== localSite && flow.to !== localSite)].filter((flow) => flow.jobs > 0);
}

export function renderPage([sites, queues], { now, findings }) {
  const flows = computeFlows(sites);
  const [currentSites, unreachableSites] = [sites.filter((site) => !isStale(site)), sites.filter((site) => site.link === "unreachable")];
  const [usedCpus, totalCpus] = [sumBy(currentSites, (site) => site.used_cpus), sumBy(currentSites, (site) => site.ncpus)];
  const problems = findings.filter((finding) => finding.severity !== "note");
  const countJobs = (site, endpoint) => sumBy(flows.filter((flow) => flow[endpoint] === site.name), (flow) => flow.jobs);
  return [
    h("div.tiles",
      renderTile("Sites", `${sites.length - unreachableSites.length} of ${sites.length}`, unreachableSites.length ? `${unreachableSites.length} unreachable` : "all answer", unreachableSites.length ? "bad" : "plain"),
      renderTile("CPUs in use", `${totalCpus ? Math.round((100 * usedCpus) / totalCpus) : 0}%`, `${formatNumber(usedCpus)} of ${formatNumber(totalCpus)}`),
      renderTile("Waiting", formatNumber(sumBy(currentSites, (site) => site.waiting)), "jobs and tasks"),
      renderTile("Away from home", formatNumber(sumBy(flows, (flow) => flow.jobs)), "running at another site"),
      h("a", { href: "#/findings" }, renderTile("Findings", formatNumber(problems.length), problems.length ? "to look into" : "nothing is wrong", problems.length ? "bad" : "good"))),
    h("div.split",
      renderCard("Sites and the jobs between them", renderMap(sites, flows)),
      h("div.stack",
        renderCard("Who lends and who borrows", renderTable(sites.filter((site) => countJobs(site, "to") + countJobs(site, "from")), {
          Site: (site) => renderSiteName(site.name),
          "Runs for others#": (site) => formatNumber(countJobs(site, "to")),
          "Runs elsewhere#": (site) => formatNumber(countJobs(site, "from")),
        }, "Every job runs at home just now.", getRowAttributes)),
        renderCard("Global queues", renderTable(queues.filter((queue) => ["global", "draining"].includes(queue.kind)), {
          Queue: (queue) => [queue.name, " ", queue.kind === "draining" && renderBadge("draining", "warn")],
          "Sites#": (queue) => queue.members.length + 1,
          "Queued here#": (queue) => formatNumber(queue.jobs.queued),
          "Elsewhere#": (queue) => formatNumber(sumBy(queue.members, (member) => member.waiting)),
          "Guests#": (queue) => formatNumber(queue.guests),
        }, "This site is in no global queue.")))),
    renderCard("Sites", renderTable(sites, {
      Site: (site) => [renderSiteName(site.name), site.vouched_by && h("span.note", ` through ${site.vouched_by}`)],
      Link: (site) => renderLinkStatus(site, now),
      "Round trip#": (site) => site.round_trip_s === null ? null : site.round_trip_s ? formatDuration(site.round_trip_s) : "< 1 ms",
      Version: (site) => site.version || null,
      "Known as of": (site) => [site.record_age_s === null ? "never" : site.record_age_s ? `${formatDuration(site.record_age_s)} ago` : "now", " ", isStale(site) && renderBadge("stale", "warn")],
      "Nodes#": (site) => formatNumber(site.nodes),
      CPUs: (site) => renderMeter(site.used_cpus, site.ncpus),
      "Waiting#": (site) => formatNumber(site.waiting),
    }, "", getRowAttributes)),
  ];
}

function renderLinkStatus(site, now) {
  if (site.link !== "unreachable") return renderBadge({ here: "this site", up: "up", heard_of: "not trusted" }[site.link], site.link === "up" ? "good" : "plain");
  return [renderBadge("unreachable", "bad"), h("span.note", site.last_heard && [" last heard ", renderRelativeTime(site.last_heard, now)], site.cause && ` ${site.cause}`)];
}

function renderMap(sites, flows) {
  const [width, height] = [640, 400];
  const radius = Math.max(4, Math.min(34, 330 / sites.length));
  const positions = new Map(sites.map((site, index) => {
    const angle = (2 * Math.PI * index) / sites.length - (sites.length === 2 ? Math.PI : Math.PI / 2);
    const scale = sites.length > 1 ? 1 : 0;
    return [site.name, { x: width / 2 + scale * 220 * Math.cos(angle), y: (sites.length === 3 ? 240 : 196) + scale * (sites.length === 3 ? 150 : 125) * Math.sin(angle) }];
  }));
  const renderLink = (fromSite, toSite, className) => {
    const [start, end] = [positions.get(fromSite), positions.get(toSite)];
    return end && h(`line.${className}`, { x1: start.x, y1: start.y, x2: end.x, y2: end.y });
  };
  const links = sites.length > MAX_SITES_WITH_ALL_LINKS ? [] : sites.filter((site) => !isStale(site)).flatMap((site) => site.links.map((link) => renderLink(site.name, link.site, "site-link")));
  const unreachableLinks = sites.filter((site) => site.link === "unreachable").map((site) => renderLink(sites[0].name, site.name, "site-link.unreachable"));
  const label = `${formatCount(sites.length, "site")}; the tables give the same facts`;
  return h("svg.map", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
    links, unreachableLinks,
    flows.filter((flow) => positions.has(flow.from)).map((flow) => renderFlow(flow, positions.get(flow.from), positions.get(flow.to), radius)),
    sites.map((site) => renderSiteMarker(site, positions.get(site.name), radius, sites.length <= 2 * MAX_SITES_WITH_ALL_LINKS, height)));
}

/** A quadratic curve, so that the two directions between a pair of sites do not overlap. */
function renderFlow(flow, from, to, radius) {
  const controlPoint = { x: (from.x + to.x) / 2 + (to.y - from.y) / 6, y: (from.y + to.y) / 2 - (to.x - from.x) / 6 };
  const getEndpoint = (center, gap) => {
    const fraction = (radius + gap) / Math.hypot(controlPoint.x - center.x, controlPoint.y - center.y);
    return { x: center.x + (controlPoint.x - center.x) * fraction, y: center.y + (controlPoint.y - center.y) * fraction };
  };
  const [start, end] = [getEndpoint(from, 8), getEndpoint(to, 18)];
  const midpoint = { x: (start.x + 2 * controlPoint.x + end.x) / 4, y: (start.y + 2 * controlPoint.y + end.y) / 4 };
  const angleDegrees = (Math.atan2(end.y - controlPoint.y, end.x - controlPoint.x) * 180) / Math.PI;
  return h(flow.stale ? "g.flow.stale" : "g.flow", { style: getSiteColorStyle(flow.from) },
    h("title", `${flow.to} runs ${formatCount(flow.jobs, "job")} of ${flow.from}`),
    h("path.stream", { d: `M${start.x} ${start.y}Q${controlPoint.x} ${controlPoint.y} ${end.x} ${end.y}`, "stroke-width": 2 + Math.log2(flow.jobs) / 2 }),
    h("path.head", { d: "M0 -6L11 0L0 6z", transform: `translate(${end.x} ${end.y}) rotate(${angleDegrees})` }),
    h("circle", { cx: midpoint.x, cy: midpoint.y, r: 13 }),
    h("text", { x: midpoint.x, y: midpoint.y }, flow.jobs > 999 ? `${Math.round(flow.jobs / 1000)}k` : flow.jobs));
}

function renderSiteMarker(site, { x, y }, radius, isLabelled, height) {
  const percent = site.ncpus ? Math.round((100 * site.used_cpus) / site.ncpus) : 0;
  const labelOffset = y >= height / 2 - 10 ? radius + 20 : -radius - 32;
  const caption = site.link === "unreachable" ? "unreachable" : `${formatNumber(site.waiting)} waiting`;
  return h(isStale(site) ? "g.site-marker.stale" : "g.site-marker", { transform: `translate(${x} ${y})`, style: getSiteColorStyle(site.name) },
    h("title", `${site.name}: ${site.used_cpus} of ${site.ncpus} CPUs in use, ${caption}`),
    h("circle.background", { r: radius, "stroke-width": radius / 5 }),
    h("circle.use", { r: radius, "stroke-width": radius / 5, pathLength: 100, "stroke-dasharray": `${percent} 100`, transform: "rotate(-90)" }),
    radius > 20 && h("text.share", `${percent}%`),
    isLabelled && [h("text.name", { y: labelOffset }, site.name), h("text.small", { y: labelOffset + 17 }, caption)]);
}
