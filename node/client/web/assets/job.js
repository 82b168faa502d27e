// The job page: status, pending reasons, event history and output.

import { getJobPath, getJson, streamText } from "./api.js";
import { h } from "./dom.js";
import { openDeleteDialog, openSignalDialog, performAction } from "./forms.js";
import {
  formatBytes, formatDateTime, formatDuration, formatIdentifier, formatNumber, renderCard, renderDescriptionList,
  renderEmptyState, renderJobBadge, renderMeter, renderOptionLinks, renderRelativeTime, renderSiteName, renderTable,
} from "./parts.js";

export const title = "Job";
/** The page displays the last MAX_DISPLAYED_CHARS of the output, and stops reading at MAX_READ_CHARS. */
const [MAX_DISPLAYED_CHARS, MAX_READ_CHARS] = [200_000, 16_000_000];

/** The state of the current output stream. */
let outputState = {};

export async function loadData({ id }) {
  const job = await getJson(getJobPath(id));
  return [job, job.state === "queued" || job.tasks?.queued ? await getJson(`${getJobPath(id)}/why`) : null];
}

export function unmountPage() {
  outputState.abortController?.abort();
  outputState = {};
}

export function renderPage([job, pendingStatus], { status, now, query }) {
  const isAuthorized = job.owner === `${status.user}@${status.site}` || (status.role === "operator" && job.owner.endsWith(`@${status.site}`));
  const channel = query.channel ?? "";
  return [
    h("div.heading", h("h1", h("span.id", job.id), " ", job.name), renderJobBadge(job), isAuthorized && renderActions(job)),
    job.comment && h("p.comment", job.comment),
    job.transfer && renderCard("Files on their way", renderMeter(job.transfer.done_bytes, job.transfer.total_bytes, `${formatBytes(job.transfer.done_bytes)} of ${formatBytes(job.transfer.total_bytes)}`)),
    pendingStatus?.sites.length > 0 && renderCard("Why it waits", renderTable(pendingStatus.sites, {
      Site: (siteStatus) => renderSiteName(siteStatus.site), Reason: (siteStatus) => h("span.wrap", siteStatus.reason), "May start#": (siteStatus) => renderRelativeTime(siteStatus.estimated_start, now),
    }, "")),
    h("div.halves",
      renderCard("Details", renderDetails(job, now)),
      renderCard("History", h("ol.history", job.events.map((event) => h("li", h("time", formatDateTime(event.at)), h("span", event.text)))))),
    !job.tasks && isAuthorized && renderCard("Output", renderOptionLinks("channel", channel, { "Standard output": "", "Standard error": "stderr" }), renderOutput(job, channel)),
  ];
}

function renderActions(job) {
  const renderButton = (label, onclick) => h("button", { onclick, "data-key": label }, label);
  const createPostHandler = (action, messagePrefix) => () => performAction("POST", `${getJobPath(job.id)}/${action}`, `${messagePrefix} ${job.id}`);
  const [isRunning, isFinished] = [job.state === "running", job.state === "finished"];
  return h("div.actions",
    !isFinished && (job.holds.includes("user") || job.error ? renderButton("Release", createPostHandler("release", "Released")) : renderButton("Hold", createPostHandler("hold", "Held"))),
    isRunning && renderButton("Signal", () => openSignalDialog(job)),
    isRunning && job.rerunnable && renderButton("Rerun", createPostHandler("rerun", "Requeueing")),
    isFinished && job.undelivered && renderButton("Deliver again", createPostHandler("redeliver", "Delivered the files of")),
    !isFinished && h("button.danger", { id: "delete", onclick: () => openDeleteDialog(job) }, "Delete"));
}

function renderDetails(job, now) {
  const { tasks, usage } = job;
  return renderDescriptionList({
    Owner: job.owner,
    Queue: job.queue,
    Project: job.project,
    Request: `${job.select}, ${job.place}`,
    Tasks: tasks && h("a", { href: `#/jobs?find=${parseInt(job.id)}` }, `${formatNumber(tasks.queued)} queued, ${formatNumber(tasks.running + tasks.exiting)} running, ${formatNumber(tasks.done)} done, of which ${formatNumber(tasks.failed)} failed`),
    "Depends on": job.depend.join(", "),
    "Runs at": job.exec_site && h("span", { id: "exec-site" }, renderSiteName(job.exec_site)),
    Nodes: job.nodes.join(", "),
    Account: job.account,
    Started: job.started && [renderRelativeTime(job.started, now), job.start_kind && `, ${formatIdentifier(job.start_kind)}`],
    "May start": job.estimated_start && renderRelativeTime(job.estimated_start, now),
    "Last heard": job.unreachable_since && renderRelativeTime(job.unreachable_since, now),
    Walltime: usage ? renderMeter(usage.walltime_s, job.walltime_s, `${formatDuration(usage.walltime_s)} of ${formatDuration(job.walltime_s)}`) : formatDuration(job.walltime_s),
    Used: usage && `${formatDuration(usage.cpu_time_s)} of CPU time, ${formatBytes(usage.peak_mem_bytes)} of memory`,
    "Exit status": job.exit_status,
    Output: job.stdout,
  });
}

function renderOutput(job, channel) {
  if (!job.started) return renderEmptyState(job.state === "finished" ? "It never ran." : "It has not started.");
  const key = `${job.id} ${job.run_count} ${channel}`;
  // A stream closes when the job's processes exit or a connection fails. The final request reads the output file.
  if (outputState.key !== key || (outputState.isClosed && !outputState.isFinal)) followOutput(job, channel, key);
  return h("pre.output", { id: "output", tabindex: 0, "data-key": key }, outputState.text);
}

async function followOutput(job, channel, key) {
  const text = outputState.key === key ? outputState.text : "";
  unmountPage();
  const state = (outputState = { key, text, abortController: new AbortController(), isFinal: job.state === "finished" });
  const setOutput = (text) => {
    state.text = text;
    const element = state === outputState && document.getElementById("output");
    if (!element) return;
    const isAtEnd = element.scrollTop + element.clientHeight >= element.scrollHeight - 4;
    element.textContent = text;
    if (isAtEnd) element.scrollTop = element.scrollHeight;
  };
  let [tail, readCharCount] = ["", 0];
  try {
    for await (const chunk of streamText(`${getJobPath(job.id)}/output?follow=true&stderr=${channel === "stderr"}`, state.abortController.signal)) {
      setOutput((tail = (tail + chunk).slice(-MAX_DISPLAYED_CHARS)));
      if ((readCharCount += chunk.length) < MAX_READ_CHARS) continue;
      state.isFinal = true;
      setOutput(`${tail}\n\n[There is more than this page reads. Use: hansa logs ${job.id}]`);
      break;
    }
  } catch (error) {
    setOutput(state.text || `[${error.message}]`);
  }
  state.isClosed = true;
}
