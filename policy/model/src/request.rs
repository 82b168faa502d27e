//! Resource requests and their placement on nodes.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::codec::Since;
use crate::limits::{MAX_CHUNK_GROUPS, MAX_CHUNKS, MAX_DURATION};
use crate::{ByteSize, DurationMs, NodeName, RequestError, SiteSelection, Text};

/// Unparsed resource values by name. Each site interprets them with its own resource definitions.
pub type Resources = BTreeMap<Text, Text>;

/// A job's resource request: a list of chunk specifications, all placed within one site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceRequest {
    pub chunks: Vec<Chunk>,
    pub place: PlacementSpec,
    /// The requested walltime. Zero until the verifier applies a default; non-zero for every
    /// accepted job.
    pub walltime: DurationMs,
    /// Job-wide resources, such as licences.
    pub job_wide: Resources,
    /// Grid Engine's `-pe`, which the site's verifier converts to chunks.
    pub parallel_environment: Option<Text>,
    /// Requests a backfill reservation while the job is pending, regardless of its priority.
    pub reserve: bool,
    /// The sites that may run the job.
    #[serde(with = "Since::<2>")]
    pub sites: SiteSelection,
}

/// `count` identical chunks, each placed on a single node. Amounts are per chunk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub count: u32,
    pub ncpus: u32,
    /// Memory per chunk. Zero until the verifier applies a default.
    pub mem: ByteSize,
    pub ngpus: u32,
    pub mpiprocs: Option<u32>,
    pub ompthreads: Option<u32>,
    /// Other resources, such as `host`, `arch`, `scratch_local`, `gpu_mem`, `cluster=^x` and
    /// `cl_x=False`.
    pub resources: Resources,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacementSpec {
    pub arrangement: Arrangement,
    /// No other job shares the nodes.
    pub exclusive: bool,
    /// The name of a resource that must have the same value on all of the job's nodes.
    pub group: Option<Text>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Arrangement {
    #[default]
    Free,
    /// All chunks on one node.
    Pack,
    /// Each chunk on a separate node.
    Scatter,
}

/// Limits that the agent enforces and the scheduler ignores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessLimits {
    /// `soft_walltime`: the job receives SIGUSR1 and continues.
    pub soft_walltime: Option<DurationMs>,
    /// `cput`: CPU time of the whole job.
    pub job_cpu_time: Option<DurationMs>,
    /// `pcput`: CPU time of each process.
    pub process_cpu_time: Option<DurationMs>,
    /// `pvmem`: address space of each process.
    pub process_virtual_memory: Option<ByteSize>,
    /// `file`: size of each file.
    pub file_size: Option<ByteSize>,
}

/// Assigns `count` instances of the request's chunk at index `chunk` to `node`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeAssignment {
    pub node: NodeName,
    pub chunk: u16,
    pub count: u32,
}

/// Node assignments in the order of the request's chunks. The script runs on the first assignment's
/// node.
pub type Placement = Vec<NodeAssignment>;

/// The resources that an attempt makes unavailable to other jobs, summed over its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockedResources {
    pub ncpus: u64,
    pub mem: ByteSize,
    pub ngpus: u64,
}

impl From<&ResourceRequest> for BlockedResources {
    fn from(request: &ResourceRequest) -> Self {
        Self { ncpus: request.count_cpus(), mem: request.sum_mem(), ngpus: request.count_gpus() }
    }
}

impl Default for Chunk {
    fn default() -> Self {
        let resources = Resources::new();
        Self {
            count: 1,
            ncpus: 1,
            mem: ByteSize::ZERO,
            ngpus: 0,
            mpiprocs: None,
            ompthreads: None,
            resources,
        }
    }
}

impl Default for ResourceRequest {
    fn default() -> Self {
        Self {
            chunks: vec![Chunk::default()],
            place: PlacementSpec::default(),
            walltime: DurationMs::ZERO,
            job_wide: Resources::new(),
            parallel_environment: None,
            reserve: false,
            sites: SiteSelection::default(),
        }
    }
}

impl ResourceRequest {
    pub fn count_chunks(&self) -> u64 {
        self.sum_over_chunks(|_| 1)
    }

    pub fn count_cpus(&self) -> u64 {
        self.sum_over_chunks(|chunk| chunk.ncpus.into())
    }

    pub fn count_gpus(&self) -> u64 {
        self.sum_over_chunks(|chunk| chunk.ngpus.into())
    }

    pub fn sum_mem(&self) -> ByteSize {
        ByteSize(self.sum_over_chunks(|chunk| chunk.mem.0))
    }

    pub fn sum_over_chunks(&self, get_amount: impl Fn(&Chunk) -> u64) -> u64 {
        let amounts =
            self.chunks.iter().map(|chunk| get_amount(chunk).saturating_mul(chunk.count.into()));
        amounts.fold(0, u64::saturating_add)
    }

    /// Iterates over the node, chunk and instance count of each assignment in `placement`.
    pub fn iter_placed_chunks<'a>(
        &'a self,
        placement: &'a [NodeAssignment],
    ) -> impl Iterator<Item = (&'a NodeName, &'a Chunk, u64)> {
        placement.iter().filter_map(|assignment| {
            Some((
                &assignment.node,
                self.chunks.get(usize::from(assignment.chunk))?,
                assignment.count.into(),
            ))
        })
    }

    /// Formats the chunks in PBS `select` syntax.
    pub fn format_select(&self) -> String {
        self.chunks.iter().map(Chunk::to_string).collect::<Vec<_>>().join("+")
    }

    /// Validates a request received from another process, for constraints that the types do not
    /// enforce.
    pub fn validate_request(&self) -> Result<(), RequestError> {
        if self.chunks.is_empty() || self.chunks.iter().any(|chunk| chunk.count == 0) {
            return Err(RequestError::from_invalid_value(
                "Resource_List.select",
                "at least one chunk is required, and each chunk count must be at least 1",
            ));
        }
        if self.chunks.len() > MAX_CHUNK_GROUPS {
            return Err(RequestError::from_exceeded_limit(
                "select",
                format!("{MAX_CHUNK_GROUPS} distinct chunk specifications"),
            ));
        }
        let rank_count = self.sum_over_chunks(|chunk| chunk.mpiprocs.unwrap_or(1).max(1).into());
        if rank_count > MAX_CHUNKS.into() {
            return Err(RequestError::from_exceeded_limit(
                "select",
                format!("{MAX_CHUNKS} chunks or MPI ranks"),
            ));
        }
        if self.walltime > MAX_DURATION {
            return Err(RequestError::from_exceeded_limit("walltime", MAX_DURATION));
        }
        Ok(())
    }
}

impl fmt::Display for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:ncpus={}", self.count, self.ncpus)?;
        if self.mem != ByteSize::ZERO {
            write!(f, ":mem={}", self.mem)?;
        }
        let gpu_count = Some(self.ngpus).filter(|&count| count > 0);
        for (name, count) in
            [("ngpus", gpu_count), ("mpiprocs", self.mpiprocs), ("ompthreads", self.ompthreads)]
        {
            if let Some(count) = count {
                write!(f, ":{name}={count}")?;
            }
        }
        for (name, value) in &self.resources {
            let quote = if value.contains([',', ':', '+']) { "\"" } else { "" };
            write!(f, ":{name}={quote}{value}{quote}")?;
        }
        Ok(())
    }
}

impl fmt::Display for PlacementSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.arrangement)?;
        if self.exclusive {
            f.write_str(":excl")?;
        }
        if let Some(group) = &self.group {
            write!(f, ":group={group}")?;
        }
        Ok(())
    }
}
