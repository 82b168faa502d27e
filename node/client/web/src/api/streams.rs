//! Streaming responses of unbounded length: a job's output, and a backup.

use std::io;

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use futures_util::stream;
use hansa_api::{Request, ServerRequest, StreamKind};
use hansa_model::{JobRef, OutputStream, codec, frame};
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    OpenApiRouter::new().routes(routes!(stream_job_output)).routes(routes!(stream_backup))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct OutputParams {
    /// Read standard error instead of standard output.
    stderr: Option<bool>,
    /// Keep streaming until the job ends.
    follow: Option<bool>,
}

/// Read the output of a started job, at any site
#[utoipa::path(get, operation_id = "output", path = "/jobs/{id}/output", tag = "jobs", params(OutputParams), responses((status = OK, body = String)))]
async fn stream_job_output(
    session: HttpSession,
    Path(id): Path<String>,
    Query(params): Query<OutputParams>,
) -> Result<impl IntoResponse, ApiError> {
    let job: JobRef = id.parse()?;
    let output_stream =
        if params.stderr == Some(true) { OutputStream::Stderr } else { OutputStream::Stdout };
    let opened = session.run_with_client(move |client| {
        let stream = client.get_job_status(&job)?.spec.resolve_joined_stream(output_stream);
        Ok(client.open_job_stream(
            &job,
            None,
            StreamKind::Logs { stream, follow: params.follow == Some(true) },
        )?)
    });
    let chunks = stream::try_unfold(
        (to_async_stream(opened.await?)?, session),
        |(mut log, session)| async {
            let mut chunk = Vec::with_capacity(64 << 10);
            let has_more = log.read_buf(&mut chunk).await? > 0 && session.is_valid();
            io::Result::Ok(has_more.then_some((chunk, (log, session))))
        },
    );
    Ok(([(CONTENT_TYPE, "text/plain; charset=utf-8")], Body::from_stream(chunks)))
}

/// Create a backup of the site, including its keys
#[utoipa::path(post, operation_id = "backup", path = "/backup", tag = "operators",
    responses((status = OK, content_type = "application/octet-stream")))]
async fn stream_backup(session: HttpSession) -> Result<impl IntoResponse, ApiError> {
    let opened = session
        .run_with_client(|client| Ok(client.open_stream(Request::Server(ServerRequest::Backup))?));
    // A truncated backup produces an error, so that no client treats it as complete.
    let chunks = stream::try_unfold(to_async_stream(opened.await?)?, |mut frames| async {
        let length = frame::parse_length(frames.read_u32_le().await?.to_le_bytes());
        let mut body = vec![0; length.map_err(io::Error::other)?];
        frames.read_exact(&mut body).await?;
        let chunk: Vec<u8> = codec::decode(&body).map_err(io::Error::other)?;
        io::Result::Ok((!chunk.is_empty()).then_some((chunk, frames)))
    });
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(chunks)))
}

/// Converts `stream` to a tokio stream, so that it blocks no thread and closes when the HTTP client
/// disconnects.
fn to_async_stream(stream: std::os::unix::net::UnixStream) -> Result<UnixStream, ApiError> {
    stream
        .set_nonblocking(true)
        .and_then(|()| UnixStream::from_std(stream))
        .map_err(ApiError::new_internal_error)
}
