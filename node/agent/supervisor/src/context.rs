//! The node-wide services that every job uses.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use hansa_agent_system::account::AccountCache;
use hansa_agent_system::lock::LockExt;
use hansa_agent_system::paths::AgentPaths;
use hansa_model::{ControlAck, LaunchId, frame};

use crate::protocol::{AgentOptions, SupervisorToAgentMessage};
use crate::resources::cgroup::Cgroups;
use crate::resources::gpus::GpuAllocator;
use crate::resources::process_tracker::Subreaper;
use crate::resources::shared_files::SharedFiles;
use crate::resources::tmpdir_pool::TmpdirPool;
use crate::shutdown::ShutdownMonitor;

pub struct SupervisorContext {
    pub paths: AgentPaths,
    pub accounts: AccountCache,
    pub shared_files: SharedFiles,
    pub tmpdir_pool: TmpdirPool,
    pub gpu_allocator: GpuAllocator,
    pub subreaper: Subreaper,
    pub shutdown: Arc<ShutdownMonitor>,
    /// The socket of the connected agent. Locked after the job table, and before the state of any
    /// job.
    pub agent_connection: Mutex<Option<UnixStream>>,
}

/// The configuration shared by all jobs that one agent connection starts.
pub struct NodeContext {
    pub agent_options: AgentOptions,
    pub cgroups: Option<Cgroups>,
}

impl SupervisorContext {
    pub fn send_to_agent(&self, message: &SupervisorToAgentMessage) {
        let mut connection = self.agent_connection.lock_ignoring_poison();
        if let Some(agent) =
            connection.take_if(|agent| frame::write_frame(&*agent, message).is_err())
        {
            let _ = agent.shutdown(Shutdown::Write);
        }
    }

    pub fn report_job_started(&self, id: LaunchId) {
        self.send_to_agent(&SupervisorToAgentMessage::Started(id));
    }

    pub fn report_control_ack(&self, id: LaunchId, control_ack: ControlAck) {
        self.send_to_agent(&SupervisorToAgentMessage::ControlAcked(id, control_ack));
    }
}
