//! Records how each command connection reached the server. The site derives the caller's scope
//! from that, for each request.

use std::io;
use std::sync::Arc;

use hansa_api::StreamResult;
use hansa_connection::{LocalSocket, inspect_caller_process, reject_connection};
use hansa_model::{Caller, CallerProcess, CallerScope, CallerSource, Intermediary, NodeName, Text};
use hansa_transport::{Stream, frames};
use nix::unistd::{Uid, gethostname};

use super::{serve_command, serve_or_relay};
use crate::run::Server;

pub(crate) async fn serve_local_socket(server: Arc<Server>, socket: LocalSocket) -> io::Error {
    let host = match gethostname() {
        Ok(host) => Text::from(host.to_string_lossy()),
        Err(error) => return error.into(),
    };
    socket
        .serve_connections(|mut caller, connection| async move {
            caller.source.host = host;
            // Root and the server's own account can read the site's key, also inside a job.
            let uid = connection.peer_cred().map(|credentials| Uid::from_raw(credentials.uid()));
            if !uid.is_ok_and(|uid| uid.is_root() || uid == Uid::effective()) {
                caller.source.process = inspect_caller_process(&connection).await;
            }
            serve_or_relay(server, caller, connection).await;
        })
        .await
}

/// Serves a command that the agent of `node` relays. `asserted` is the agent's claim, of which only
/// the account, its groups and the process are used.
pub(crate) async fn serve_node_command(
    server: Arc<Server>,
    node: NodeName,
    asserted: Caller,
    stream: Stream,
) {
    let source = Box::new(CallerSource {
        host: node.as_str().into(),
        intermediary: Some(Intermediary::Node(node.clone())),
        process: asserted.source.process,
    });
    let mut caller = Caller { source, ..Caller::new(asserted.name, asserted.groups) };
    let is_compute_node =
        server.engine.run_task(move |engine| Ok(engine.replica.get_site().is_compute_node(&node)));
    match is_compute_node.await {
        Ok(true) => {
            caller.groups.clear();
            caller = look_up_groups(&server, caller).await;
        }
        Ok(false) => {}
        Err(error) => return reject_connection(stream, error).await,
    }
    serve_command(server, caller, stream).await;
}

/// Serves a command that a peer relays from inside one of this site's jobs.
pub(crate) async fn serve_relayed_command(server: Arc<Server>, caller: Caller, mut stream: Stream) {
    if frames::write_frame(&mut stream, &StreamResult::Ok(())).await.is_ok() {
        let caller = look_up_groups(&server, caller).await;
        serve_command(server, caller, stream).await;
    }
}

/// Returns the scope of `caller` when it connects, which selects its limits and the site that
/// handles its requests.
pub(super) async fn get_initial_scope(server: &Server, caller: &Caller) -> CallerScope {
    if caller.source.intermediary.is_none() && caller.source.process == CallerProcess::OutsideJob {
        return CallerScope::Full;
    }
    let caller = caller.clone();
    let scope =
        server.engine.run_task(|engine| Ok(engine.replica.get_site().get_caller_scope(caller)));
    scope.await.unwrap_or(CallerScope::ReadOnly)
}

/// Returns `caller` with the groups that its account has on this host. If this host does not know
/// the account, a job has only the group under which it was submitted.
async fn look_up_groups(server: &Server, caller: Caller) -> Caller {
    server.caller_cache.refresh_groups(caller.clone()).await.unwrap_or(caller)
}
