//! Endpoints that query jobs.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query};
use hansa_api::{DetailLevel, JobCursor, JobFilter};
use hansa_model::{self as model, JobNumber, JobRef, Program};
use hansa_views::{Job, JobState, PendingExplanation};
use serde::de::IntoDeserializer;
use serde::de::value::Error as DeserializeError;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{JsonResult, parse_comma_separated};
use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

/// Maximum number of pages scanned by one request, after which it returns a cursor.
const MAX_SCANNED_PAGES: usize = 128;
const MAX_WAIT_SECONDS: u32 = 300;
const WAIT_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    OpenApiRouter::new()
        .routes(routes!(list_jobs))
        .routes(routes!(get_job))
        .routes(routes!(explain_job))
        .routes(routes!(get_job_script))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct JobListParams {
    /// Comma-separated states: queued, held, waiting, running, suspended, exiting, finished.
    state: Option<String>,
    /// Comma-separated user names.
    user: Option<String>,
    /// Comma-separated queue names.
    queue: Option<String>,
    /// The site where the job runs or ran.
    site: Option<String>,
    /// A case-insensitive substring of the job name.
    name: Option<String>,
    /// Return only the job or array with this number.
    number: Option<u64>,
    /// Include finished jobs.
    all: Option<bool>,
    /// List each array's tasks after it.
    tasks: Option<bool>,
    newest_first: Option<bool>,
    /// Maximum number of jobs in the page, from 1 to 2000; 100 by default.
    limit: Option<u32>,
    /// The `next` value of the previous page.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct JobPage {
    jobs: Vec<Job>,
    /// The cursor of the next page, or null at the end. A short or empty page may still have one.
    next: Option<String>,
}

impl JobListParams {
    fn build_filter(&self) -> Result<JobFilter, ApiError> {
        let state_names: Vec<String> =
            parse_comma_separated(self.state.as_deref()).unwrap_or_default();
        let parse_state = |name: &String| JobState::deserialize(name.as_str().into_deserializer());
        let states: Result<Vec<_>, DeserializeError> =
            state_names.iter().map(parse_state).collect();
        let states = states.map_err(ApiError::new_bad_request)?;
        Ok(JobFilter {
            owners: parse_comma_separated(self.user.as_deref())?,
            queues: parse_comma_separated(self.queue.as_deref())?,
            states: model::JobState::ALL
                .iter()
                .copied()
                .filter(|&job_state| states.contains(&job_state.into()))
                .collect(),
            number: self.number.map(JobNumber),
            include_finished: self.all == Some(true) || states.contains(&JobState::Finished),
            include_tasks: self.tasks == Some(true),
            name: self.name.as_deref().map(Into::into),
            exec_site: self.site.as_deref().map(str::parse).transpose()?,
            newest_first: self.newest_first == Some(true),
            limit: None,
        })
    }

    fn parse_cursor(&self) -> Option<JobCursor> {
        let Some(cursor) = &self.cursor else { return Some(JobCursor::default()) };
        let (number, row) = cursor.split_once('-')?;
        Some(JobCursor { number: number.parse().ok()?, row: row.parse().ok()? })
    }
}

/// List this site's jobs, a page at a time
#[utoipa::path(get, path = "/jobs", tag = "jobs", params(JobListParams), responses((status = OK, body = JobPage)))]
async fn list_jobs(
    session: HttpSession,
    Query(params): Query<JobListParams>,
) -> JsonResult<JobPage> {
    let (filter, limit) = (params.build_filter()?, params.limit.unwrap_or(100));
    if !(1..=hansa_api::JobQuery::MAX_PAGE_SIZE).contains(&(limit as usize)) {
        return Err(ApiError::new_bad_request("limit must be between 1 and 2000"));
    }
    let mut next_cursor = Some(
        params
            .parse_cursor()
            .ok_or_else(|| ApiError::new_bad_request("the cursor parameter is malformed"))?,
    );
    let page = session.run_with_client(move |client| {
        let mut jobs = Vec::new();
        for _ in 0..MAX_SCANNED_PAGES {
            let remaining = limit - jobs.len() as u32;
            let Some(from) = next_cursor.filter(|_| remaining > 0) else { break };
            let filter = JobFilter { limit: Some(remaining), ..filter.clone() };
            let page = client.get_job_page(hansa_api::JobQuery {
                filter,
                detail: DetailLevel::Full,
                from,
            })?;
            jobs.extend(page.statuses.into_iter().map(Job::from));
            next_cursor = page.next;
        }
        Ok(JobPage {
            jobs,
            next: next_cursor.map(|cursor| format!("{}-{}", cursor.number, cursor.row)),
        })
    });
    page.await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct WaitParams {
    /// Wait up to this many seconds, at most 300, for the job to finish before responding.
    wait_s: Option<u32>,
}

/// Get a job of any site, optionally waiting for it to finish
#[utoipa::path(get, operation_id = "job", path = "/jobs/{id}", tag = "jobs", params(WaitParams), responses((status = OK, body = Job)))]
async fn get_job(
    session: HttpSession,
    Path(id): Path<String>,
    Query(params): Query<WaitParams>,
) -> JsonResult<Job> {
    let id: JobRef = id.parse()?;
    let wait_timeout = Duration::from_secs(params.wait_s.unwrap_or(0).min(MAX_WAIT_SECONDS).into());
    let started_at = tokio::time::Instant::now();
    loop {
        let id = id.clone();
        let status = session.run_with_client(move |client| Ok(client.get_job_status(&id)?)).await?;
        if status.state.is_terminal() || started_at.elapsed() >= wait_timeout {
            return Ok(Json(status.into()));
        }
        tokio::time::sleep(WAIT_POLL_INTERVAL).await;
    }
}

/// Get a job's pending reason at each site
#[utoipa::path(get, operation_id = "why", path = "/jobs/{id}/why", tag = "jobs", responses((status = OK, body = PendingExplanation)))]
async fn explain_job(
    session: HttpSession,
    Path(id): Path<String>,
) -> JsonResult<PendingExplanation> {
    let id: JobRef = id.parse()?;
    session.run_with_client(move |client| Ok(Json(client.explain_job(&id)?.into()))).await
}

/// Get the script or command of an unfinished job
#[utoipa::path(get, operation_id = "script", path = "/jobs/{id}/script", tag = "jobs", responses((status = OK, body = String)))]
async fn get_job_script(session: HttpSession, Path(id): Path<String>) -> Result<String, ApiError> {
    let id: JobRef = id.parse()?;
    Ok(match &session.run_with_client(move |client| Ok(client.get_payload(&id)?)).await?.program {
        Program::Script { text, .. } => String::from_utf8_lossy(text).into(),
        Program::Command(arguments) => arguments.join(" "),
        Program::Shell => String::new(),
    })
}
