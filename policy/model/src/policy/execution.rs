//! `[execution]`: how agents run jobs, and the site's hook commands.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::values::get_default_duration;
use super::{CheckpointConfig, VmConfig};
use crate::{ByteSize, DurationMs, Text};

/// The `[execution]` table, which the server sends to every agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ExecutionConfig {
    /// Delay between TERM and KILL.
    pub kill_grace: DurationMs,
    pub cpu_enforcement: CpuEnforcement,
    /// The `PATH` that jobs start with.
    pub path: Text,
    /// Whether a script starts after the user's login shell has read its profile.
    pub login_shell: bool,
    /// The lowest uid of a user account. Accounts with a lower uid are system accounts and cannot
    /// run remote jobs.
    pub first_user_uid: u32,
    /// How long an interactive job waits for its command to attach.
    pub attach_timeout: DurationMs,
    pub stage_in_timeout: DurationMs,
    /// Maximum bytes that one attempt may stage in. The same limit applies separately to stage-out.
    pub staging_quota: ByteSize,
    /// Retention time for files left in scratch or a sandbox, and for output that could not be
    /// staged out.
    pub keep_leftovers: DurationMs,
    /// Runs on each node of a job before the job starts. A failure fails the launch.
    pub prologue: Option<Hook>,
    /// Runs on each node of a job after its processes have exited.
    pub epilogue: Option<Hook>,
    /// Prints a job's credentials, before the job starts and again while it runs.
    pub credentials: Option<CredentialsConfig>,
    pub checkpoint: CheckpointConfig,
    pub vm: Arc<VmConfig>,
    /// Health checks by name. The node starts no job while one fails.
    pub health_checks: BTreeMap<Text, Probe>,
    /// Network adapters, such as `ib0`, that must be up on each node that has them.
    pub adapters: Vec<Text>,
    /// Collectors by name. Each prints `name=value` lines, which become node resources.
    pub collectors: BTreeMap<Text, Probe>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CpuEnforcement {
    /// A job's CPU time is capped at its requested CPU count.
    #[default]
    Limit,
    /// A job may use idle CPUs, and is limited to its request under contention.
    Shares,
}

/// An absolute program path and its arguments, executed without a shell.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct NodeCommand(Vec<String>);

impl NodeCommand {
    /// Returns the program and its arguments. The slice is never empty.
    pub fn as_argv(&self) -> &[String] {
        &self.0
    }
}

impl TryFrom<Vec<String>> for NodeCommand {
    type Error = &'static str;

    fn try_from(argv: Vec<String>) -> Result<Self, Self::Error> {
        match argv.first() {
            Some(program) if program.starts_with('/') => Ok(Self(argv)),
            _ => Err("a command must begin with an absolute path, as in [\"/etc/hansa/check\"]"),
        }
    }
}

/// A command that is run for one job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    pub command: NodeCommand,
    #[serde(default = "get_default_duration::<30>")]
    pub timeout: DurationMs,
}

/// A command that is run periodically on the node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    pub command: NodeCommand,
    #[serde(default = "get_default_duration::<30>")]
    pub timeout: DurationMs,
    #[serde(default = "get_default_duration::<60>")]
    pub every: DurationMs,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CredentialsConfig {
    pub command: NodeCommand,
    #[serde(default = "get_default_duration::<30>")]
    pub timeout: DurationMs,
    #[serde(default = "get_default_duration::<3600>")]
    pub every: DurationMs,
    /// The job environment variable that holds the path of the file with the command's output.
    #[serde(default = "get_default_credentials_variable")]
    pub variable: Text,
}

fn get_default_credentials_variable() -> Text {
    "KRB5CCNAME".into()
}

impl Default for ExecutionConfig {
    fn default() -> Self {
        Self {
            kill_grace: DurationMs::from_secs(10),
            cpu_enforcement: CpuEnforcement::default(),
            path: "/usr/local/bin:/usr/bin:/bin".into(),
            login_shell: true,
            first_user_uid: 1000,
            attach_timeout: DurationMs::from_secs(60),
            stage_in_timeout: DurationMs::from_secs(3600),
            staging_quota: ByteSize::from_mib(100 << 10),
            keep_leftovers: DurationMs::from_secs(14 * 86_400),
            prologue: None,
            epilogue: None,
            credentials: None,
            checkpoint: CheckpointConfig::default(),
            vm: Arc::default(),
            health_checks: BTreeMap::new(),
            adapters: Vec::new(),
            collectors: BTreeMap::new(),
        }
    }
}

impl ExecutionConfig {
    /// Returns the combined timeout of the prologue and credentials hooks on one node.
    pub fn get_setup_timeout(&self) -> DurationMs {
        let credentials_timeout =
            self.credentials.as_ref().map_or(DurationMs::ZERO, |hook| hook.timeout);
        self.prologue.as_ref().map_or(DurationMs::ZERO, |hook| hook.timeout) + credentials_timeout
    }

    /// Returns the epilogue's timeout, or zero if none is configured.
    pub fn get_epilogue_timeout(&self) -> DurationMs {
        self.epilogue.as_ref().map_or(DurationMs::ZERO, |hook| hook.timeout)
    }
}
