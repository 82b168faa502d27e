// The findings page: detected problems, and pending jobs with their reasons.

import { getJson } from "./api.js";
import { h } from "./dom.js";
import {
  formatIdentifier, formatNumber, renderBadge, renderCard, renderEmptyState, renderJobLink, renderRelativeTime,
  renderTable,
} from "./parts.js";

export const title = "Findings";
const SEVERITY_CLASSES = { error: "bad", warning: "warn", note: "info" };
const JOB_FINDING_KINDS = ["can_never_run", "idle_while_waiting", "stuck_transfer"];

export const loadData = () => getJson("/backlog");

export function renderPage(backlog, { findings, now }) {
  const renderFinding = (finding) => h("li",
    renderBadge(formatIdentifier(finding.kind), SEVERITY_CLASSES[finding.severity]),
    h("div", h("p", finding.summary), h("p.note", finding.advice)),
    finding.subject && JOB_FINDING_KINDS.includes(finding.kind) && renderJobLink(finding.subject));
  return [
    renderCard("Findings", findings.length ? h("ul.findings", findings.map(renderFinding)) : renderEmptyState("Nothing is wrong: peers, nodes and replicas answer, files move, and no node idles while jobs wait.")),
    renderCard("What waits, and why", renderTable(backlog.slice(0, 100), {
      "First job": (pendingClass) => renderJobLink(pendingClass.first_job),
      "Jobs#": (pendingClass) => formatNumber(pendingClass.count),
      Owner: (pendingClass) => pendingClass.owner.split("@")[0],
      Request: (pendingClass) => pendingClass.select,
      Reason: (pendingClass) => h("span.wrap", pendingClass.reason.replace("Not Running: ", "")),
      "Since#": (pendingClass) => renderRelativeTime(pendingClass.since, now),
      "May start#": (pendingClass) => renderRelativeTime(pendingClass.estimated_start, now),
    }, "No job waits for nodes.")),
  ];
}
