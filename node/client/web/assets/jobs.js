// Search and filter this site's jobs.

import { getJson } from "./api.js";
import { h } from "./dom.js";
import {
  formatDuration, formatNumber, renderCard, renderJobBadge, renderJobLink, renderOptionLinks, renderPager,
  renderRelativeTime, renderSearchBox, renderSiteName, renderTable,
} from "./parts.js";

export const title = "Jobs";
const STATE_FILTERS = { All: "", Running: "running,suspended,exiting", Queued: "queued", Held: "held,waiting", Finished: "finished" };

export function loadData({ query }) {
  const { find = "", state, user, queue, site, cursor } = query;
  // If `find` is a job id, search by job number and include array tasks.
  const [, id] = find.match(/^(\d+)(\[\d*\])?(\..*)?$/) ?? [];
  const search = id ? { number: id, tasks: true } : { name: find };
  const page = getJson("/jobs", { ...search, state, user, queue, site, cursor, all: !state, newest_first: true, limit: 50 });
  return page.catch((error) => (error.status === 400 ? { jobs: [], errorMessage: error.message } : Promise.reject(error)));
}

export function renderPage({ jobs, next: nextCursor, errorMessage }, { now, query }) {
  const isFiltered = Object.keys(query).length > 0;
  const emptyMessage = errorMessage ?? (nextCursor ? "None so far; there are older jobs to search." : isFiltered ? "No job matches." : "No job has been submitted yet.");
  return renderCard("Jobs",
    h("div.toolbar",
      renderSearchBox("find", "Name or id", query.find), renderSearchBox("user", "User", query.user),
      renderSearchBox("queue", "Queue", query.queue), renderSearchBox("site", "Runs at", query.site),
      renderOptionLinks("state", query.state ?? "", STATE_FILTERS)),
    renderTable(jobs, {
      Job: (job) => renderJobLink(job.id),
      Name: (job) => h("span.clip", { title: job.name }, job.name),
      State: renderJobBadge,
      Owner: (job) => job.owner.split("@")[0],
      Queue: (job) => job.queue,
      "Runs at": (job) => (job.tasks ? `${formatNumber(job.tasks.running)} running, ${formatNumber(job.tasks.done)} done` : job.exec_site && renderSiteName(job.exec_site)),
      "CPUs#": (job) => formatNumber(job.ncpus),
      "Time#": (job) => job.usage && formatDuration(job.usage.walltime_s),
      "Submitted#": (job) => renderRelativeTime(job.submitted, now),
    }, emptyMessage, (job) => ({ "data-key": job.id })),
    renderPager(query, nextCursor));
}
