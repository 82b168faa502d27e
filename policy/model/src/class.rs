//! Scheduling equivalence classes: the job attributes visible to a scheduler. Jobs of one class are
//! ranked, advertised and claimed together.

use serde::{Deserialize, Serialize};

use crate::codec::Since;
use crate::{Digest, GroupName, ProjectName, QueueName, ResourceRequest, Text, UserId, Version};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EquivalenceClass {
    pub owner: UserId,
    pub group: Option<GroupName>,
    pub project: Option<ProjectName>,
    pub queue: QueueName,
    pub priority: i16,
    pub request: ResourceRequest,
    pub file_access: FileAccess,
    /// Whether the job has a stage-in, which occupies its nodes before the walltime starts.
    pub has_stage_in: bool,
    /// The oldest format version that can represent the job. Sites and nodes with an older version
    /// never receive it.
    #[serde(with = "Since::<2>")]
    pub version: Version,
}

/// Content hash of an equivalence class, so a claim can be filled only with the request it was made
/// for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClassId(pub Digest);

impl EquivalenceClass {
    pub fn compute_id(&self) -> ClassId {
        ClassId(Digest::from_value(self))
    }
}

/// Which sites can access a job's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileAccess {
    /// Any site, because the job is portable.
    Any,
    /// Sites that share all of the listed filesystems.
    SharedFilesystems(Vec<Filesystem>),
    /// Only the origin, because the job uses a path outside every shared filesystem.
    OriginOnly,
}

/// Two sites share a filesystem if both configure the same `name` and `path`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Filesystem {
    pub name: Text,
    pub path: Text,
}
