//! A site's policy: one TOML file that is validated and then applied through the Raft log.

mod acl;
mod error;
mod execution;
mod fairshare;
mod filesystems;
mod jobs;
mod key_versions;
mod limits;
mod lockdown;
mod occupancy;
mod peers;
mod pool;
mod preemption;
mod queue;
mod quotas;
mod redaction;
mod resources;
mod scheduling;
mod scripts;
mod services;
mod shared_queues;
mod template;
mod users;
mod validation;
mod values;
mod vm;

use std::collections::BTreeMap;

pub use acl::{Acl, AclSubject};
pub use error::{PolicyError, ValidationError, find_closest_name};
pub use execution::*;
pub use fairshare::*;
pub use filesystems::SharedFilesystemError;
pub use jobs::*;
pub use limits::*;
pub use occupancy::OccupancyPhase;
pub use peers::*;
pub use pool::AccountPool;
pub use preemption::*;
pub use queue::*;
pub use resources::*;
pub use scheduling::*;
pub use scripts::*;
use serde::{Deserialize, Serialize};
pub use services::*;
pub use shared_queues::NotGlobalQueueError;
pub use template::{TemplateOptions, render_template};
pub use users::*;
pub use values::{GlobPattern, ScalarValue};
pub use vm::*;

use crate::limits::MAX_POLICY_BYTES;
use crate::{ByteSize, ProjectName, QueueName, Text};

/// The unparsed policy file and the scripts that it references. This is the form stored in the log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicySource {
    pub text: String,
    /// Script sources, keyed by the path written in the policy file.
    pub scripts: BTreeMap<String, String>,
}

impl From<&str> for PolicySource {
    fn from(text: &str) -> Self {
        Self { text: text.into(), scripts: BTreeMap::new() }
    }
}

impl PolicySource {
    /// Fills `scripts` by calling `read_script` for each script path in `text`.
    pub fn load_scripts<E: std::fmt::Display>(
        &mut self,
        read_script: impl Fn(&str) -> Result<String, E>,
    ) -> Result<(), PolicyError> {
        for script in self.parse_toml()?.scripts.iter_references() {
            let to_read_error =
                |error| script.build_error(format!("cannot read {:?}: {error}", script.path));
            let text = read_script(script.path)
                .map_err(|error| to_read_error(error).into_policy_error(self))?;
            self.scripts.insert(script.path.into(), text);
            self.check_size()?;
        }
        Ok(())
    }

    /// Returns `text` without a byte-order mark. Line and column numbers refer to this string.
    fn get_text_without_bom(&self) -> &str {
        self.text.trim_start_matches('\u{feff}')
    }

    fn parse_toml(&self) -> Result<Policy, PolicyError> {
        self.check_size()?;
        toml::from_str(self.get_text_without_bom())
            .map_err(|error| PolicyError::from_toml(self.get_text_without_bom(), &error))
    }

    fn check_size(&self) -> Result<(), PolicyError> {
        if self.text.len() + self.scripts.values().map(String::len).sum::<usize>()
            > MAX_POLICY_BYTES
        {
            let limit = ByteSize(MAX_POLICY_BYTES as u64);
            let cause = format!("the policy and its scripts are too large: the limit is {limit}");
            return Err(PolicyError { position: None, cause });
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Policy {
    pub default_queue: Option<QueueName>,
    pub users: UsersConfig,
    pub peers: PeersConfig,
    pub jobs: JobsConfig,
    pub queues: BTreeMap<QueueName, QueueConfig>,
    /// The configured projects. If the map is empty, a job may specify any project.
    pub projects: BTreeMap<ProjectName, ProjectConfig>,
    /// The configured parallel environments. If the map is empty, a job may specify any parallel
    /// environment.
    pub parallel_environments: BTreeMap<Text, ParallelEnvironment>,
    /// Maps filesystem names to paths. Two sites share a filesystem if both configure the same name
    /// and path.
    pub filesystems: BTreeMap<Text, Text>,
    pub execution: ExecutionConfig,
    pub scheduling: SchedulingConfig,
    pub fairshare: FairshareConfig,
    pub limits: Vec<RunLimit>,
    pub resources: BTreeMap<Text, ResourceConfig>,
    pub nodes: Vec<NodeRule>,
    pub scripts: ScriptsConfig,
    pub recovery: RecoveryConfig,
    pub extensions: ExtensionsConfig,
    pub history: HistoryConfig,
    pub mail: Option<MailConfig>,
    pub kerberos: Option<KerberosConfig>,
}

impl Policy {
    /// Parses the policy file and validates its cross-references. Does not run the scripts.
    pub fn parse(source: &PolicySource) -> Result<Self, PolicyError> {
        let mut policy = source.parse_toml()?;
        policy.validate_tables(source).map_err(|error| error.into_policy_error(source))?;
        policy.normalize_filesystem_paths();
        Ok(policy)
    }
}
