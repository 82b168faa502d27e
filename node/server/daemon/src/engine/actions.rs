//! Executes the actions that the replica emits. Their log entries are already durable, and no
//! action may block.

use hansa_api::ServerToAgentMessage;
use hansa_connection::wire::{AgentEnvelope, LeaderSessionId};
use hansa_protocol::{DispatchMessage, PeerMessage};
use hansa_replica::{PendingSnapshot, ReplicaAction};
use hansa_site::SiteOutput;
use hansa_transport::generate_random_bytes;

use super::ActionExecutor;
use super::handle::PendingRequest;
use crate::services::read_clock;
use crate::{background, store_transfer};

impl ActionExecutor {
    pub(super) fn execute_action(&mut self, action: ReplicaAction) {
        match action {
            ReplicaAction::Output(output) => self.execute_output(output),
            ReplicaAction::Send { address, message } => {
                if let Some(connection) = self.server.replicas.get(&address) {
                    connection.send(&message);
                }
            }
            ReplicaAction::BecameLeader => {
                tracing::info!("this replica became leader");
                let nonce = u64::from_le_bytes(generate_random_bytes());
                self.leader_session = Some(LeaderSessionId { epoch: self.epoch, nonce });
            }
            ReplicaAction::SteppedDown => {
                const REASON: &str = "this replica is no longer the leader";
                tracing::info!("{REASON}");
                self.leader_session = None;
                for (_, connection) in self.server.agents.list_connections() {
                    connection.send(&AgentEnvelope::SteppedDown);
                }
                self.server.peers.close_all(REASON);
            }
            ReplicaAction::MembershipChanged { request_id, result } => {
                if let Some(PendingRequest::MembershipChange(reply)) =
                    self.pending_requests.remove(&request_id)
                {
                    let _ = reply.send(result);
                }
            }
            ReplicaAction::Snapshot(pending_snapshot) => self.save_snapshot(pending_snapshot),
            ReplicaAction::FetchArchive { address } => {
                tokio::spawn(store_transfer::fetch_and_install_archive(
                    self.server.clone(),
                    address,
                ));
            }
            ReplicaAction::Removed => {
                tracing::warn!("this replica has been removed from its site; shutting down");
                self.exit_result.get_or_insert(Ok(()));
            }
        }
    }

    fn execute_output(&mut self, output: SiteOutput) {
        match output {
            SiteOutput::Response { request_id, rpc_result } => {
                if let Some(PendingRequest::Response(reply)) =
                    self.pending_requests.remove(&request_id)
                {
                    let _ = reply.send(rpc_result);
                }
            }
            SiteOutput::Route { request_id, route } => {
                if let Some(PendingRequest::Route(reply)) =
                    self.pending_requests.remove(&request_id)
                {
                    let _ = reply.send(route);
                }
            }
            SiteOutput::ToAgent { node, message } => {
                let launched = match &message {
                    ServerToAgentMessage::Launch { launch, .. } => Some(launch.assignment.clone()),
                    _ => None,
                };
                self.server.agents.send(&node, &AgentEnvelope::Message(message));
                if let Some(assignment) = launched {
                    tracing::info!(job = %assignment.attempt.job, %node, "launching");
                }
            }
            SiteOutput::ToPeer { site, message } => {
                self.server.peers.send(&site, &message);
                match message {
                    PeerMessage::Dispatch(DispatchMessage::Grant { attempt, .. }) => {
                        tracing::debug!(job = %attempt.job, %site, "granting a claim");
                    }
                    PeerMessage::Dispatch(DispatchMessage::RejectClaim(_)) => {
                        tracing::debug!(%site, "rejecting a claim");
                    }
                    _ => {}
                }
            }
            SiteOutput::Fence { node, command } => {
                tokio::spawn(background::fence_node(self.server.clone(), node, command));
            }
            SiteOutput::Mail { job, recipients, body } => {
                self.mail_queue.enqueue_mail(job, recipients, body)
            }
            SiteOutput::Log { job, text } => tracing::info!(%job, "{text}"),
        }
    }

    fn save_snapshot(&self, pending_snapshot: PendingSnapshot) {
        let server = self.server.clone();
        tokio::task::spawn_blocking(move || {
            let saved = pending_snapshot
                .into_stored_snapshot()
                .and_then(|snapshot| server.store_reader.save_snapshot(snapshot));
            server.engine.submit_task(|engine| match saved {
                Ok(saved) => engine.replica.handle_snapshot_saved(read_clock(), saved),
                Err(error) => engine.stop_with_error(error),
            });
        });
    }
}
