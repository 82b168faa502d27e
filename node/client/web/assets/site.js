// The site page: node timelines, load, queues, replicas and fairshare.

import { getJson } from "./api.js";
import { h } from "./dom.js";
import { openDrainDialog, openMaintenanceDialog, performAction } from "./forms.js";
import {
  formatDuration, formatIdentifier, formatNumber, renderBadge, renderCard, renderEmptyState, renderMeter,
  renderOptionLinks, renderPager, renderRelativeTime, renderSearchBox, renderTable, renderTile,
} from "./parts.js";
import { computeDefaultSpan, renderAxis, renderNodeTimeline } from "./timeline.js";

export const title = "Site";
const NODE_STATE_CLASSES = { free: "good", busy: "info", exclusive: "info", drained: "warn", maintenance: "warn", unreachable: "bad", submit_host: "plain" };
const SPAN_OPTIONS = { Fit: "", "30 min": "1800", "6 h": "21600", "1 d": "86400", "7 d": "604800" };

export const loadData = ({ query }) => Promise.all([
  getJson("/nodes", { name: query.node, cursor: query.cursor, limit: 40 }),
  ...["/plan", "/reservations", "/load", "/queues", "/replicas", "/shares"].map((path) => getJson(path)),
]);

export function renderPage([{ nodes, next: nextCursor }, plan, reservations, samples, queues, replicas, shares], { status, now, query }) {
  const span = Number(query.span) || computeDefaultSpan(nodes, plan, now);
  const { ncpus = 0, used_cpus: usedCpus = 0 } = samples.at(-1) ?? {};
  const renderNodeRow = (node) => h("div.node", { "data-key": node.name },
    h("div.node-summary",
      h("strong", node.name), renderBadge(formatIdentifier(node.state), NODE_STATE_CLASSES[node.state]),
      h("span.note", { title: node.comment }, node.last_heard ? ["last heard ", renderRelativeTime(node.last_heard, now)] : node.state === "drained" ? node.comment : `${node.used_cpus} of ${node.ncpus} CPUs`),
      status.role === "operator" && renderNodeControls(node)),
    renderNodeTimeline(node, { plan, reservations, now, span }));
  const renderLegendItem = (kind, label) => h("span.key", h(`span.bar.${kind}`), label);
  return [
    h("div.tiles",
      renderTile("CPUs in use", `${ncpus ? Math.round((100 * usedCpus) / ncpus) : 0}%`, `${formatNumber(usedCpus)} of ${formatNumber(ncpus)}`),
      renderTile("Running", formatNumber(status.jobs.running + status.jobs.exiting), "of this site's jobs"),
      renderTile("Queued", formatNumber(status.jobs.queued), "free to start"),
      renderTile("Held", formatNumber(status.jobs.held + status.jobs.waiting), "or waiting for their time")),
    renderCard("Nodes",
      h("div.toolbar", renderSearchBox("node", "Find a node", query.node), renderOptionLinks("span", query.span ?? "", SPAN_OPTIONS),
        h("span.legend", renderLegendItem("running", "running, by origin"), renderLegendItem("planned", "planned"), renderLegendItem("reserved", "reserved"), renderLegendItem("maintenance", "maintenance"))),
      nodes.length ? h("div.timeline", h("div.node", h("span"), renderAxis(span)), nodes.map(renderNodeRow)) : renderEmptyState(query.node ? "No node has such a name." : "No node has joined yet. Run hansa token, then hansa agent on the node."),
      renderPager(query, nextCursor)),
    h("div.halves",
      renderCard("CPUs in use", renderChart(samples, now, (sample) => sample.used_cpus, (sample) => sample.ncpus)),
      renderCard("Jobs and tasks waiting", renderChart(samples, now, (sample) => sample.waiting))),
    h("div.halves",
      renderCard("Queues", renderTable(queues, {
        Queue: (queue) => queue.name, Kind: (queue) => queue.kind,
        "Queued#": (queue) => formatNumber(queue.jobs.queued), "Running#": (queue) => formatNumber(queue.jobs.running), "Guests#": (queue) => formatNumber(queue.guests),
      }, "The policy has no queue.")),
      h("div.stack",
        renderCard("Fairshare", renderTable(shares.toSorted((a, b) => b.usage - a.usage).slice(0, 12), {
          Who: (entry) => entry.name, Used: (entry) => renderMeter(entry.usage, 1, formatPercent(entry.usage)), "Due#": (entry) => formatPercent(entry.share),
        }, "Nobody has used this site yet.")),
        renderCard("Replicas", renderTable(replicas, {
          Replica: (replica) => replica.id, Address: (replica) => replica.address,
          State: (replica) => (replica.reachable ? renderBadge(replica.leader ? "leader" : replica.voter ? "follower" : "catching up", "good") : renderBadge("unreachable", "bad")),
          "Behind#": (replica) => formatNumber(replica.behind),
        }, "")))),
  ];
}

const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

function renderNodeControls(node) {
  const renderButton = (label, onclick) => h("button.link", { onclick, "aria-label": `${label}: ${node.name}` }, label);
  const createDeleteHandler = (resource, messageSuffix) => () => performAction("DELETE", `/nodes/${node.name}/${resource}`, `${node.name} ${messageSuffix}`);
  return h("span.controls",
    node.state === "drained" ? renderButton("Resume", createDeleteHandler("drain", "is no longer drained")) : renderButton("Drain", () => openDrainDialog(node)),
    node.maintenance ? renderButton("Clear maintenance", createDeleteHandler("maintenance", "has no maintenance")) : renderButton("Maintenance", () => openMaintenanceDialog(node)));
}

/** A step chart, since each sample is valid until the next. */
function renderChart(samples, now, getValue, getUpperBound = getValue) {
  if (!samples.length) return renderEmptyState("Nothing has happened yet.");
  const [width, height] = [600, 130];
  const start = Math.min(Date.parse(samples[0].at), now - 60_000);
  const maxValue = Math.max(1, ...samples.map(getUpperBound), ...samples.map(getValue));
  const getX = (sample) => (width * (Date.parse(sample.at) - start)) / (now - start);
  const pathData = `M${getX(samples[0])} ${height}${samples.map((sample) => `H${getX(sample)}V${height - (height * getValue(sample)) / maxValue}`).join("")}H${width}`;
  const label = `now ${getValue(samples.at(-1))}, at most ${Math.max(...samples.map(getValue))}`;
  return h("figure.chart",
    h("span.note", formatNumber(maxValue)),
    h("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      h("path.area", { d: `${pathData}V${height}z` }), h("path.edge", { d: pathData })),
    h("figcaption", h("span", `${formatDuration(Math.round((now - start) / 1000))} ago`), h("span", `now: ${formatNumber(getValue(samples.at(-1)))}`)));
}
