//! HTTP equivalent of `hansa cluster`.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use hansa_api::ClusterRequest;
use hansa_client::{Client, generate_idempotency_key};
use hansa_model::{ByteSize, RequestError, ReservationNumber};
use hansa_views::{Timestamp, VirtualCluster};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{JsonResult, OperationResult, to_duration_ms, to_timestamp_ms};
use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

const MAX_CONSOLE_INPUT_BYTES: usize = 4096;
const MAX_CONSOLE_OUTPUT_BYTES: u64 = 1 << 20;
const CONSOLE_READ_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    OpenApiRouter::new()
        .routes(routes!(list_clusters, create_cluster))
        .routes(routes!(delete_cluster))
        .routes(routes!(exchange_console_io))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = WantedCluster)]
struct CreateClusterRequest {
    name: Option<String>,
    /// The start time. Defaults to now.
    start: Option<Timestamp>,
    duration_s: u32,
    image: String,
    machines: u32,
    /// CPUs per VM.
    ncpus: u32,
    mem_bytes: u64,
    /// Additional users who may use the cluster.
    #[serde(default)]
    users: Vec<String>,
    /// `vxlan`, or one of the site's bridges.
    network: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Keys)]
struct ConsoleInput {
    /// The text to write to the console, up to 4096 bytes. If empty, the console is only read.
    #[serde(default)]
    input: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Screen)]
struct ConsoleOutput {
    /// The last 64 KiB of output. The response to this request's input appears in a later request.
    output: String,
}

/// List the virtual clusters and their VMs
#[utoipa::path(get, operation_id = "clusters", path = "/clusters", tag = "site", responses((status = OK, body = Vec<VirtualCluster>)))]
async fn list_clusters(session: HttpSession) -> JsonResult<Vec<VirtualCluster>> {
    session.fetch_list(Client::list_clusters).await
}

/// Create a virtual cluster, which is confirmed or rejected immediately
#[utoipa::path(post, path = "/clusters", tag = "site", responses((status = CREATED, body = VirtualCluster)))]
async fn create_cluster(
    session: HttpSession,
    Json(body): Json<CreateClusterRequest>,
) -> Result<(StatusCode, Json<VirtualCluster>), ApiError> {
    let created = session.run_with_client(move |client| {
        Ok(client.create_cluster(ClusterRequest {
            idempotency_key: generate_idempotency_key()?,
            name: body.name.map(Into::into),
            start: body.start.map(to_timestamp_ms),
            duration: to_duration_ms(body.duration_s),
            image: body.image.parse()?,
            vm_count: body.machines,
            ncpus: body.ncpus,
            mem: ByteSize(body.mem_bytes),
            users: body.users.iter().map(|user| user.parse()).collect::<Result<_, _>>()?,
            network: body.network.map(Into::into),
        })?)
    });
    Ok((StatusCode::CREATED, Json(created.await?.into())))
}

/// Delete a virtual cluster, ending its VMs and jobs
#[utoipa::path(delete, path = "/clusters/{number}", tag = "site", responses((status = OK, body = OperationResult)))]
async fn delete_cluster(
    session: HttpSession,
    Path(number): Path<u64>,
) -> JsonResult<OperationResult> {
    session
        .run_with_client(move |client| Ok(client.delete_cluster(ReservationNumber(number))?))
        .await
        .map(|()| Json(OperationResult::default()))
}

/// Write to a VM's serial console and read its output
#[utoipa::path(post, operation_id = "console", path = "/clusters/{number}/machines/{machine}/console", tag = "site", responses((status = OK, body = ConsoleOutput)))]
async fn exchange_console_io(
    session: HttpSession,
    Path((number, machine)): Path<(u64, u32)>,
    Json(body): Json<ConsoleInput>,
) -> JsonResult<ConsoleOutput> {
    if body.input.len() > MAX_CONSOLE_INPUT_BYTES {
        return Err(RequestError::from_exceeded_limit("the input", MAX_CONSOLE_INPUT_BYTES).into());
    }
    let output = session.run_with_client(move |client| {
        let (mut console, mut output) =
            (client.open_console(ReservationNumber(number), machine)?, Vec::new());
        let mut exchange = || -> io::Result<usize> {
            console.set_read_timeout(Some(CONSOLE_READ_TIMEOUT))?;
            console.write_all(body.input.as_bytes())?;
            console.shutdown(Shutdown::Write)?;
            (&console).take(MAX_CONSOLE_OUTPUT_BYTES).read_to_end(&mut output)
        };
        exchange()
            .map_err(|error| RequestError::from_unreachable(format!("the console ({error})")))?;
        Ok(output)
    });
    Ok(Json(ConsoleOutput { output: String::from_utf8_lossy(&output.await?).into_owned() }))
}
