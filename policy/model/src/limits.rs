//! Input size limits. Each is well above the sizes seen in normal use.

pub use hansa_codec::MAX_FRAME_BYTES;

use crate::DurationMs;

/// Maximum size of a job's script or command line.
pub const MAX_SCRIPT_BYTES: usize = 4 << 20;
/// Maximum size of a job's environment, including variable names.
pub const MAX_ENVIRONMENT_BYTES: usize = 1 << 20;
/// Maximum encoded size of a job's options, including paths, resources and dependencies.
pub const MAX_OPTIONS_BYTES: usize = 256 << 10;
/// Maximum size of a site's policy file.
pub const MAX_POLICY_BYTES: usize = 4 << 20;
/// Maximum number of tasks in one array.
pub const MAX_ARRAY_TASKS: u32 = 1_000_000;
/// Maximum sum of the chunk counts in one request.
pub const MAX_CHUNKS: u32 = 1_000_000;
/// Maximum number of distinct chunk specifications in one request.
pub const MAX_CHUNK_GROUPS: usize = 1024;
/// Maximum length of a job name, as in PBS.
pub const MAX_JOB_NAME_BYTES: usize = 236;
/// Maximum length of a site, node, queue, user, group or project name.
pub const MAX_NAME_BYTES: usize = 64;
/// Maximum number of signals that `qsig` may send to one attempt.
pub const MAX_SIGNALS_PER_ATTEMPT: usize = 1024;
/// Maximum walltime or other duration.
pub const MAX_DURATION: DurationMs = DurationMs::from_secs(100 * 366 * 86_400);
