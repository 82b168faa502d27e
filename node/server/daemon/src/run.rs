//! Server startup and shutdown, and the state shared by the server's tasks.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, io, thread};

use hansa_connection::wire::AgentEnvelope;
use hansa_connection::{CallerCache, LocalSocket};
use hansa_model::{NodeName, SiteName, TimestampMs};
use hansa_protocol::PeerMessage;
use hansa_store::{Store, StoreReader};
use hansa_transport::{ConnectionRegistry, Endpoint};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::ca::LocalCa;
use crate::commands::{self, AdmissionControl};
use crate::connections::{self, RejectedJoinLog, ReplicaConnections};
use crate::engine::{self, EngineHandle, ReplicaStatus};
use crate::{ServerConfig, ServerError, background, get_store_directory, web};

/// Additional worker threads would only wait for the engine thread.
const MAX_WORKER_THREADS: usize = 4;

pub(crate) struct Server {
    pub config: ServerConfig,
    /// The `host:port` at which others connect to this replica.
    pub address: String,
    /// URL of the HTTP listener, if it is running.
    pub web_url: Option<String>,
    pub web_certificate_expiry: Option<TimestampMs>,
    pub store_directory: PathBuf,
    pub store_reader: StoreReader,
    pub ca: LocalCa,
    pub endpoint: Endpoint,
    pub engine: EngineHandle,
    pub status: watch::Receiver<ReplicaStatus>,
    pub admission: AdmissionControl,
    pub rejected_joins: RejectedJoinLog,
    pub caller_cache: CallerCache,
    /// Every replica is connected to the agents; only the leader is connected to peers. Only the
    /// engine modifies `agents` and `peers`, so the site receives connection events in order.
    pub agents: ConnectionRegistry<NodeName, AgentEnvelope>,
    pub peers: ConnectionRegistry<SiteName, PeerMessage>,
    pub replicas: ReplicaConnections,
}

impl Server {
    /// Returns the addresses advertised to other sites.
    pub fn get_public_addresses(&self, status: &ReplicaStatus) -> Vec<String> {
        if self.config.dial_out_only { Vec::new() } else { status.replicas.clone() }
    }
}

pub(crate) fn build_runtime() -> io::Result<Runtime> {
    let worker_count =
        thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKER_THREADS);
    Builder::new_multi_thread().worker_threads(worker_count).enable_all().build()
}

/// Serves the site in `directory` until SIGTERM or SIGINT, or until this replica is removed.
pub fn run_server(directory: &Path) -> Result<(), ServerError> {
    configure_malloc_thresholds();
    let runtime = build_runtime()?;
    let result = runtime.block_on(serve_site(directory));
    runtime.shutdown_background();
    result
}

/// Fixes glibc's mmap and trim thresholds. By default glibc raises the thresholds dynamically and
/// then retains each snapshot's buffers.
fn configure_malloc_thresholds() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in
        [(nix::libc::M_MMAP_THRESHOLD, 2 << 20), (nix::libc::M_TRIM_THRESHOLD, 4 << 20)]
    {
        // SAFETY: `mallopt` takes two integers and no pointers.
        unsafe { nix::libc::mallopt(parameter, bytes) };
    }
}

async fn serve_site(directory: &Path) -> Result<(), ServerError> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let config = ServerConfig::load_from_directory(directory)?;
    let store = Store::open(&get_store_directory(directory))?;
    let address = config.get_advertised_address()?;
    let ca = LocalCa::load_from_directory(directory, &address)?;
    let credentials = ca.get_current().generate_replica_credentials()?;
    let endpoint =
        Endpoint::listen(config.bind_socket()?, &credentials, ca.replica_key.reset_secret())?;
    let web = web::bind_http_listener(&config, &address)?;
    LocalSocket::raise_descriptor_limit()?;
    // Commands that connect during log replay wait in the socket's backlog.
    let socket =
        LocalSocket::bind(config.socket.as_ref().unwrap_or(&directory.join("server.sock")))?;

    let (engine, task_receiver) = EngineHandle::new();
    let (status_sender, mut status) = watch::channel(ReplicaStatus::default());
    let server = Arc::new(Server {
        config,
        address,
        web_url: web.as_ref().map(|web| web.url.clone()),
        web_certificate_expiry: web.as_ref().and_then(|web| web.certificate_expiry),
        store_directory: get_store_directory(directory),
        store_reader: store.create_reader(),
        ca,
        endpoint,
        engine,
        status: status.clone(),
        admission: AdmissionControl::default(),
        rejected_joins: RejectedJoinLog::default(),
        caller_cache: CallerCache::default(),
        agents: ConnectionRegistry::default(),
        peers: ConnectionRegistry::default(),
        replicas: ReplicaConnections::default(),
    });
    let (exit_sender, mut engine_exit) = oneshot::channel();
    let (engine_server, runtime) = (server.clone(), tokio::runtime::Handle::current());
    thread::Builder::new().name("engine".into()).spawn(move || {
        let _context = runtime.enter();
        let _ = exit_sender.send(engine::run_engine(
            engine_server,
            store,
            &task_receiver,
            status_sender,
        ));
    })?;

    let serving = async {
        // An engine that fails to start publishes no status and reports its error through
        // `engine_exit`.
        if status.changed().await.is_err() {
            return std::future::pending().await;
        }
        connections::start_connection_tasks(&server);
        background::start_background_tasks(&server);
        if let Some(listener) = web {
            web::start_http_server(&server, listener);
        }
        tracing::info!(site = %server.ca.site(), address = server.address, "serving");
        if let Err(error) = notify_systemd() {
            tracing::warn!(%error, "cannot send the readiness notification to systemd");
        }
        // The socket listener runs on a worker thread to save each command a thread switch, and in
        // a `JoinSet` so that it is aborted with the `serving` future.
        let listening = JoinSet::from_iter([commands::serve_local_socket(server.clone(), socket)]);
        listening.join_all().await.remove(0)
    };
    let result = tokio::select! {
        error = serving => Err(error.into()),
        result = &mut engine_exit => {
            // The command that removed this replica may be relayed through it, so wait for its
            // response to be delivered.
            tokio::time::sleep(commands::RESPONSE_DRAIN_DELAY).await;
            result.unwrap_or(Ok(()))
        }
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    server.engine.submit_task(engine::Engine::request_stop);
    server.endpoint.close("the server has stopped").await;
    if !engine_exit.is_terminated() {
        let _ = engine_exit.await;
    }
    result
}

fn notify_systemd() -> io::Result<()> {
    let Some(socket) = env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}
