// Sign-in, routing and page refresh.

import * as api from "./api.js";
import { h, updateChildren } from "./dom.js";
import * as findings from "./findings.js";
import { openSubmitDialog, showToast } from "./forms.js";
import * as grid from "./grid.js";
import * as job from "./job.js";
import * as jobs from "./jobs.js";
import { formatDuration, renderCard } from "./parts.js";
import * as site from "./site.js";

const PAGES = { "": grid, site, jobs, job, findings };
const TABS = { Grid: "", Site: "site", Jobs: "jobs", Findings: "findings" };
/** Server events trigger a refresh, throttled to the minimum interval. The maximum is the polling interval. */
const [MIN_REFRESH_INTERVAL_MS, MAX_REFRESH_INTERVAL_MS] = [700, 3000];

const [header, main] = ["bar", "page"].map((id) => document.getElementById(id));
let currentView = { refreshedAt: 0 };
let [refreshTimer, latestRefreshId] = [0, 0];

function parseRoute() {
  const [path, search] = location.hash.slice(2).split("?");
  const [name, id = ""] = path.split("/");
  return { name: Object.hasOwn(PAGES, name) ? name : "", id: decodeURIComponent(id), query: Object.fromEntries(new URLSearchParams(search)) };
}

async function refreshPage() {
  clearTimeout(refreshTimer);
  if (!api.isSignedIn()) return showSignIn();
  const [refreshId, route] = [++latestRefreshId, parseRoute()];
  const page = PAGES[route.name];
  const [statusResult, findingsResult, dataResult] = await Promise.allSettled([api.getJson("/status"), api.getJson("/findings"), page.loadData(route)]);
  if (refreshId !== latestRefreshId) return;
  if (statusResult.reason?.status === 401) {
    api.clearSession();
    return showSignIn();
  }
  if (statusResult.value) {
    const context = { ...route, status: statusResult.value, now: Date.parse(statusResult.value.now), findings: findingsResult.value ?? [] };
    const body = dataResult.reason ? renderCard("This cannot be shown", h("p", dataResult.reason.message)) : page.renderPage(dataResult.value, context);
    const key = `${route.name}/${route.id}`;
    if (key !== currentView.key) currentView.page?.unmountPage?.();
    updateChildren(main, [h("div.page", { "data-key": key }, body)]);
    if (currentView.key && key !== currentView.key) main.focus({ preventScroll: true });
    document.title = `${route.id || page.title} · ${statusResult.value.site} · Hansa`;
    currentView = { refreshedAt: Date.now(), key, page, context };
  }
  // If the status request failed, keep the previous content and mark it as stale.
  main.classList.toggle("stale", !statusResult.value);
  updateHeader(currentView.context, route, statusResult.value ? null : currentView.refreshedAt);
  refreshTimer = setTimeout(refreshIfVisible, MAX_REFRESH_INTERVAL_MS);
}

const refreshIfVisible = () => document.hidden || refreshPage();

function updateHeader(context, route, staleSince) {
  const problemCount = context?.findings.filter((finding) => finding.severity !== "note").length;
  const renderTab = ([label, name]) =>
    h("a", { href: `#/${name}`, "aria-current": (name === route.name || name === `${route.name}s`) && "page" },
      label, name === "findings" && problemCount > 0 && h("span.count", problemCount));
  const connectionStatus = staleSince === null ? h("span.live", "Live") : h("span.live.disconnected", { role: "alert" },
    staleSince ? `No answer for ${formatDuration(Math.round((Date.now() - staleSince) / 1000))}` : "No answer");
  updateChildren(header, [
    renderBrand(context?.status.site),
    h("nav.tabs", { "aria-label": "Pages" }, Object.entries(TABS).map(renderTab)),
    h("div.tools", connectionStatus,
      context && h("button.primary", { id: "submit", onclick: () => openSubmitDialog(context.status) }, "Submit"),
      h("button.quiet", { onclick: toggleTheme, "aria-label": "Switch between light and dark" }, "◐"),
      context && h("button.quiet", { onclick: () => api.signOut().finally(refreshPage), title: `${context.status.user}, ${context.status.role}` }, "Sign out")),
  ]);
}

const renderBrand = (name) => h("a.brand", { href: "#/" }, h("img", { src: "/assets/icon.svg", alt: "" }), "Hansa", name && h("span", name));

function showSignIn() {
  currentView.page?.unmountPage?.();
  currentView = { refreshedAt: 0 };
  main.classList.remove("stale");
  updateChildren(header, [renderBrand()]);
  updateChildren(main, [h("div.page.narrow", { "data-key": "sign-in" },
    renderCard("Sign in", h("p", "On a host of this site, run"), h("pre", "hansa web"), h("p", "and open the link that it prints. A link works once.")))]);
}

function toggleTheme() {
  const isDark = (localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.setItem("theme", (document.documentElement.dataset.theme = isDark ? "light" : "dark"));
}

/** Browsers limit connections per host, so a hidden tab closes its event stream. */
async function subscribeToEvents() {
  for (;;) {
    const abortController = new AbortController();
    document.addEventListener("visibilitychange", () => abortController.abort(), { signal: abortController.signal });
    try {
      for await (const chunk of api.isSignedIn() && !document.hidden ? api.streamText("/events", abortController.signal) : []) {
        if (!chunk.includes("event:") || currentView.isRefreshScheduled) continue;
        currentView.isRefreshScheduled = true;
        clearTimeout(refreshTimer);
        refreshTimer = setTimeout(refreshIfVisible, currentView.refreshedAt + MIN_REFRESH_INTERVAL_MS - Date.now());
      }
    } catch {
      // The next refresh reports the error.
    }
    abortController.abort();
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

async function handleNavigation() {
  const [, secret] = location.hash.split("#sign-in=");
  if (secret) {
    history.replaceState(null, "", "#/");
    await api.signIn(secret).catch(() => showToast("That link has expired or has been used."));
  }
  await refreshPage();
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
addEventListener("hashchange", handleNavigation);
addEventListener("stale", refreshPage);
document.addEventListener("visibilitychange", refreshIfVisible);
await handleNavigation();
subscribeToEvents();
