//! The protocol between a host's supervisor and its guest agent. Only the host opens streams.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use hansa_agent_core::StartRequest;
use hansa_agent_system::paths::AgentPaths;
use hansa_api::{Assignment, StagingDirection};
use hansa_model::policy::ExecutionConfig;
use hansa_model::{
    AttemptControl, AttemptResult, LaunchId, NodeName, OutputStream, ResourceUsage, TimestampMs,
};
use serde::{Deserialize, Serialize};

use crate::protocol::SupervisorRequest;

#[derive(Debug, Serialize, Deserialize)]
pub enum GuestStreamKind {
    /// The first stream. The response is [`GuestToHostMessage::Ready`] or [`GuestToHostMessage::Failed`].
    Configure(GuestConfig),
    /// Carries [`HostToGuestMessage`] and [`GuestToHostMessage`] messages. When the host closes it, the guest cleans up
    /// the job and closes its end.
    Job(Box<(StartRequest, ExecutionConfig)>),
    /// Carries the job's output.
    Output(LaunchId, OutputStream),
    /// A file transfer into or out of the job's sandbox.
    Files(LaunchId, StagingDirection),
    /// A connection to the guest's supervisor.
    Session(SupervisorRequest),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GuestConfig {
    /// The host's node name, as used in job placements.
    pub node: NodeName,
    pub hostname: String,
    /// The VMs on the private network, including this one.
    pub cluster_hosts: Vec<(String, Ipv4Addr)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HostToGuestMessage {
    /// The wall-clock time. A guest's clock stops while the VM is paused.
    Clock(TimestampMs),
    /// Starts the job, after its files have been transferred.
    Start,
    Control(AttemptControl),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum GuestToHostMessage {
    Ready,
    Failed(String),
    Started,
    /// The job's resource usage, sent every second while the job runs. Also serves as the guest's
    /// heartbeat.
    Usage(ResourceUsage),
    Exited(AttemptResult),
}

/// Lists the distinct files that a job writes its output to.
pub fn list_output_files(paths: &AgentPaths, job: &Assignment) -> Vec<(OutputStream, PathBuf)> {
    let mut files = [OutputStream::Stdout, OutputStream::Stderr]
        .map(|output_stream| (output_stream, paths.get_output_path(job, output_stream)))
        .to_vec();
    files.dedup_by(|later, earlier| later.1 == earlier.1);
    files.retain(|(_, path)| path != Path::new("/dev/null") && job.spec.interactive.is_none());
    files
}
