//! Server-sent events for each change to this site's jobs.

use std::time::Duration;

use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use hansa_api::{ChangeCursor, JobChanges};
use hansa_views::JobChange;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

/// Interval between polls for job changes. Changes within one interval are coalesced into one event
/// per job, which bounds the cost on a busy site.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    OpenApiRouter::new().routes(routes!(stream_job_events))
}

/// Stream changes to this site's jobs
///
/// A `job` event contains a `JobChange`. A `reset` event is sent first, and again whenever changes
/// were missed; the client must then reload its state.
#[utoipa::path(get, operation_id = "events", path = "/events", tag = "jobs",
    responses((status = OK, body = JobChange, content_type = "text/event-stream")))]
async fn stream_job_events(session: HttpSession) -> Result<impl IntoResponse, ApiError> {
    let cursor = fetch_changes(&session, None).await?.next;
    let updates = stream::unfold((session, cursor), |(session, cursor)| async move {
        tokio::time::sleep(POLL_INTERVAL).await;
        if !session.is_valid() {
            return None;
        }
        let JobChanges { jobs, has_overflowed, next } =
            fetch_changes(&session, Some(cursor)).await.ok()?;
        let jobs = jobs
            .into_iter()
            .map(|row| Event::default().event("job").json_data(JobChange::from(row)));
        Some((
            stream::iter(has_overflowed.then(build_reset_event).into_iter().chain(jobs)),
            (session, next),
        ))
    });
    Ok(Sse::new(stream::iter([build_reset_event()]).chain(updates.flatten()))
        .keep_alive(KeepAlive::default()))
}

async fn fetch_changes(
    session: &HttpSession,
    cursor: Option<ChangeCursor>,
) -> Result<JobChanges, ApiError> {
    session.run_with_client(move |client| Ok(client.get_job_changes(cursor)?)).await
}

fn build_reset_event() -> Result<Event, axum::Error> {
    Ok(Event::default().event("reset").data("{}"))
}
