//! The `job` table passed to scripts. Durations are in seconds and sizes in bytes.

use std::collections::BTreeMap;
use std::fmt;

use hansa_model::{
    ByteSize, DurationMs, EquivalenceClass, GroupName, JobSpec, ProjectName, QueueName,
    ResourceRequest, Resources, SiteName, Text, UserName,
};
use mlua::serde::SerializeOptions;
use mlua::{Lua, LuaSerdeExt, Value};
use serde::de::Visitor;
use serde::{Deserialize, Deserializer, Serialize};

/// Luau numbers are doubles, so larger integers would lose precision in a round trip.
const MAX_SAFE_INTEGER: u64 = 1 << 53;

/// The identity of a job's owner.
#[derive(Clone, Copy, Debug)]
pub struct Submitter<'a> {
    pub user: &'a UserName,
    /// The user's origin site. `None` for a client-side script.
    pub site: Option<&'a SiteName>,
    /// The user's groups at this site.
    pub groups: &'a [GroupName],
    pub is_remote: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobTable {
    pub user: UserName,
    pub site: Option<SiteName>,
    pub guest: bool,
    pub group: Option<GroupName>,
    pub groups: Vec<GroupName>,
    pub queue: Option<QueueName>,
    pub project: Option<ProjectName>,
    pub priority: i16,
    pub walltime: u64,
    pub ncpus: u64,
    pub mem: u64,
    pub ngpus: u64,
    pub chunks: Vec<ChunkTable>,
    pub resources: BTreeMap<Text, ScalarValue>,
    pub exclusive: bool,
    pub parallel_environment: Option<Text>,
    pub reserve: bool,
    // An advert does not include the following fields, so only a verifier at the job's origin
    // receives them.
    pub name: Option<Text>,
    pub account: Option<Text>,
    pub soft_walltime: Option<u64>,
    pub tasks: Option<u64>,
    pub interactive: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ChunkTable {
    count: u32,
    ncpus: u32,
    #[serde(default)]
    mem: u64,
    #[serde(default)]
    ngpus: u32,
    mpiprocs: Option<u32>,
    ompthreads: Option<u32>,
    #[serde(default)]
    resources: BTreeMap<Text, ScalarValue>,
}

/// A resource value in text form. A script may also assign a number or a boolean.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct ScalarValue(Text);

impl JobTable {
    pub fn from_class(submitter: Submitter, class: &EquivalenceClass) -> Self {
        Self {
            group: class.group.clone(),
            queue: Some(class.queue.clone()),
            project: class.project.clone(),
            priority: class.priority,
            ..Self::from_request(submitter, &class.request)
        }
    }

    pub fn from_spec(submitter: Submitter, spec: &JobSpec) -> Self {
        let is_local = !submitter.is_remote;
        Self {
            group: spec.group.clone(),
            queue: spec.queue.clone(),
            project: spec.project.clone(),
            priority: spec.priority,
            name: is_local.then(|| spec.name.clone()),
            account: spec.account.clone(),
            soft_walltime: spec.limits.soft_walltime.map(DurationMs::as_secs),
            tasks: spec.array.as_ref().map(|array| array.tasks.count().into()),
            interactive: is_local.then_some(spec.interactive.is_some()),
            ..Self::from_request(submitter, &spec.request)
        }
    }

    fn from_request(submitter: Submitter, request: &ResourceRequest) -> Self {
        Self {
            user: submitter.user.clone(),
            site: submitter.site.cloned(),
            guest: submitter.is_remote,
            group: None,
            groups: submitter.groups.to_vec(),
            queue: None,
            project: None,
            priority: 0,
            walltime: request.walltime.as_secs(),
            ncpus: request.count_cpus().min(MAX_SAFE_INTEGER),
            mem: request.sum_mem().0.min(MAX_SAFE_INTEGER),
            ngpus: request.count_gpus().min(MAX_SAFE_INTEGER),
            chunks: request.chunks.iter().map(ChunkTable::from).collect(),
            resources: to_script_resources(&request.job_wide),
            exclusive: request.place.exclusive,
            parallel_environment: request.parallel_environment.clone(),
            reserve: request.reserve,
            name: None,
            account: None,
            soft_walltime: None,
            tasks: None,
            interactive: None,
        }
    }
}

impl From<&hansa_model::Chunk> for ChunkTable {
    fn from(chunk: &hansa_model::Chunk) -> Self {
        let &hansa_model::Chunk { count, ncpus, ngpus, mpiprocs, ompthreads, .. } = chunk;
        let (mem, resources) =
            (chunk.mem.0.min(MAX_SAFE_INTEGER), to_script_resources(&chunk.resources));
        Self { count, ncpus, mem, ngpus, mpiprocs, ompthreads, resources }
    }
}

impl From<&ChunkTable> for hansa_model::Chunk {
    fn from(chunk: &ChunkTable) -> Self {
        let &ChunkTable { count, ncpus, ngpus, mpiprocs, ompthreads, .. } = chunk;
        let (mem, resources) = (ByteSize(chunk.mem), to_model_resources(&chunk.resources));
        Self { count, ncpus, mem, ngpus, mpiprocs, ompthreads, resources }
    }
}

impl<'de> Deserialize<'de> for ScalarValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An untagged enum would first copy a table of any depth, bypassing the sandbox limits.
        struct ScalarVisitor;

        impl Visitor<'_> for ScalarVisitor {
            type Value = Text;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string, number or boolean")
            }

            fn visit_str<E>(self, text: &str) -> Result<Text, E> {
                Ok(text.into())
            }

            fn visit_bool<E>(self, flag: bool) -> Result<Text, E> {
                Ok(if flag { "True" } else { "False" }.into())
            }

            fn visit_i64<E>(self, number: i64) -> Result<Text, E> {
                Ok(number.to_string().into())
            }

            fn visit_f64<E>(self, number: f64) -> Result<Text, E> {
                Ok(number.to_string().into())
            }
        }

        deserializer.deserialize_any(ScalarVisitor).map(Self)
    }
}

fn to_script_resources(resources: &Resources) -> BTreeMap<Text, ScalarValue> {
    resources.iter().map(|(name, value)| (name.clone(), ScalarValue(value.clone()))).collect()
}

pub(crate) fn to_model_resources(resources: &BTreeMap<Text, ScalarValue>) -> Resources {
    resources.iter().map(|(name, ScalarValue(value))| (name.clone(), value.clone())).collect()
}

/// Converts `value` to a plain Lua table, with `None` as `nil`.
pub(crate) fn to_lua_table(lua: &Lua, value: &impl Serialize) -> mlua::Result<Value> {
    let options = SerializeOptions::new().serialize_none_to_null(false).set_array_metatable(false);
    // Disable the memory limit temporarily: with a limit, mlua wraps each field in a protected
    // call, which doubles the cost.
    let memory_limit = lua.set_memory_limit(0)?;
    let table = lua.to_value_with(value, options);
    lua.set_memory_limit(memory_limit)?;
    table
}
