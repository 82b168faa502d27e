//! Operator commands for a running site. The caller's role is checked by the site, not by the
//! command.

mod audit;
mod backup;
mod ca;
pub mod config;
mod health;
mod leases;
pub mod node;
pub mod peer;
pub mod replica;
mod token;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hansa_api::{JoinRole, OperatorRequest};
use hansa_client::{Client, ClientError};
use hansa_model::{DurationMs, JobId, RequestError};

pub use self::audit::{AuditArgs, print_verifier_result_counts};
pub use self::backup::BackupArgs;
pub use self::ca::CaCommand;
pub use self::config::ConfigCommand;
pub use self::health::{print_diagnostics, print_status};
pub use self::leases::LeasesArgs;
pub use self::node::NodeCommand;
pub use self::peer::PeerCommand;
pub use self::replica::ReplicaCommand;
pub use self::token::TokenArgs;
use crate::output::{print_line, print_notice};

/// Timeout for waiting until a connection opens or closes. It exceeds the idle timeout of a dead
/// connection, including on a busy server.
const CONNECTION_WAIT_TIMEOUT: Duration = Duration::from_secs(20);
const CONNECTION_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(skip)]
pub struct InviteArgs {
    /// How long the token is valid
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    valid_for: DurationMs,
}

impl InviteArgs {
    pub fn run_command(self, client: &mut Client, role: JoinRole) -> Result<()> {
        ensure!(self.valid_for > DurationMs::ZERO, "--valid-for must be greater than 0");
        print_line(client.create_join_token(role, self.valid_for)?)
    }
}

/// Sends a `lost` declaration, retrying until `CONNECTION_WAIT_TIMEOUT`. The site rejects it while
/// a connection is open, and a dead connection stays open until it times out.
fn declare_lost(client: &mut Client, request: &OperatorRequest) -> Result<Vec<JobId>, ClientError> {
    let is_still_connected =
        |result: &_| matches!(result, Err(ClientError::Rejected(RequestError::Conflict(_))));
    let (started_at, mut result) = (Instant::now(), client.apply_operator_change(request.clone()));
    if is_still_connected(&result) {
        print_notice(
            "The node or site is still connected. Waiting for the connection to time out...",
        );
    }
    while is_still_connected(&result) && started_at.elapsed() < CONNECTION_WAIT_TIMEOUT {
        thread::sleep(CONNECTION_POLL_INTERVAL);
        result = client.apply_operator_change(request.clone());
    }
    result
}
