//! Grid Engine's slots and `-l` resources. A slot is a chunk of one CPU, and memory is specified
//! per slot.

use hansa_model::{
    Arrangement, ByteSize, Chunk, DurationMs, JobSpec, ResourceRequest, Text, ValueError,
};

use crate::distribute::distribute_count;
use crate::lexer::{is_identifier, split_assignment, split_items};
use crate::{ErrorKind, values};

/// Conventional names of parallel environments that place all slots on one node.
const SINGLE_NODE_ENVIRONMENTS: [&str; 12] = [
    "smp",
    "sm",
    "shm",
    "shared",
    "sharedmem",
    "omp",
    "openmp",
    "thread",
    "threads",
    "threaded",
    "pthreads",
    "multicore",
];

#[derive(Default)]
pub(super) struct SlotRequest {
    environment: Option<(Text, u32)>,
    /// The value of `h_vmem`, which takes precedence over `requested_memory`.
    memory_limit: Option<ByteSize>,
    /// The maximum of the memory resources other than `h_vmem`, such as `mem_free`.
    requested_memory: ByteSize,
    gpu_count: u32,
    pub host: Option<Text>,
}

impl SlotRequest {
    /// Applies `-pe name n[-m]`, using the lower bound of `range`.
    pub fn set_environment(
        &mut self,
        name: &str,
        range: &str,
        warnings: &mut Vec<String>,
    ) -> Result<(), ValueError> {
        let min_slots = range.split(['-', ',']).find(|bound| !bound.is_empty()).unwrap_or(range);
        let slots = values::parse_positive_count(min_slots)?;
        if min_slots != range {
            warnings.push(format!(
                "slot ranges are not supported, so {slots} slots are used for {range}"
            ));
        }
        self.environment = Some((name.into(), slots));
        Ok(())
    }

    pub fn add_resources(
        &mut self,
        list: &str,
        spec: &mut JobSpec,
        warnings: &mut Vec<String>,
    ) -> Result<(), ErrorKind> {
        for item in split_items(list, ',').filter(|item| !item.is_empty()) {
            let (name, value) = split_assignment(item);
            if !is_identifier(name) {
                return Err(ErrorKind::from_illegal_value(
                    "-l",
                    format!("{name:?} is not a valid resource name"),
                ));
            }
            self.set_resource(name, value, spec, warnings)
                .map_err(|error| ErrorKind::from_invalid_resource(name, error))?;
        }
        Ok(())
    }

    fn set_resource(
        &mut self,
        name: &str,
        raw_value: Option<&str>,
        spec: &mut JobSpec,
        warnings: &mut Vec<String>,
    ) -> Result<(), ValueError> {
        let value = raw_value.unwrap_or("True");
        match name.to_ascii_lowercase().as_str() {
            _ if value.eq_ignore_ascii_case("infinity") => {}
            "h_rt" => spec.request.walltime = parse_duration(value)?,
            "s_rt" => spec.limits.soft_walltime = Some(parse_duration(value)?),
            "h_cpu" => spec.limits.process_cpu_time = Some(parse_duration(value)?),
            "h_fsize" => spec.limits.file_size = Some(parse_size(value)?),
            "h_vmem" => self.memory_limit = Some(parse_size(value)?),
            "s_vmem" | "h_rss" | "h_data" | "mem" | "mem_free" | "mf" | "m_mem_free"
            | "virtual_free" | "vf" => {
                self.requested_memory = self.requested_memory.max(parse_size(value)?)
            }
            "gpu" | "gpus" | "ngpus" => {
                self.gpu_count = values::parse_count(value)
                    .or_else(|error| values::parse_flag(value).map(u32::from).map_err(|_| error))?;
            }
            "exclusive" | "excl" => spec.request.place.exclusive = values::parse_flag(value)?,
            // Grid Engine's names for Linux on x86-64, such as `lx-amd64`.
            "arch" | "a" if value.ends_with("amd64") || value == "linux-x64" => {
                spec.request.job_wide.insert("arch".into(), "x86_64".into());
            }
            "hostname" | "h" => self.host = Some(value.into()),
            "site" => spec.request.sites = value.parse()?,
            "qname" | "q" => spec.queue = Some(value.parse()?),
            "h_stack" | "s_stack" | "h_core" | "s_core" | "s_cpu" | "s_data" | "s_rss"
            | "s_fsize" => warnings.push(format!("the limit {name} has no effect")),
            _ => _ = spec.request.job_wide.insert(name.into(), value.into()),
        }
        Ok(())
    }

    pub fn build_chunks(&self, request: &mut ResourceRequest) {
        let mut slot =
            Chunk { mem: self.memory_limit.unwrap_or(self.requested_memory), ..Chunk::default() };
        slot.resources.extend(self.host.clone().map(|host| ("host".into(), host)));
        if let Some((name, slots)) = &self.environment {
            slot.count = *slots;
            request.parallel_environment = Some(name.clone());
            let lowercase_name = name.to_ascii_lowercase();
            if lowercase_name
                .split(|c: char| !c.is_ascii_alphabetic())
                .any(|token| SINGLE_NODE_ENVIRONMENTS.contains(&token))
            {
                request.place.arrangement = Arrangement::Pack;
                slot.ompthreads = Some(*slots);
            }
        }
        request.chunks = vec![slot];
        distribute_count(request, self.gpu_count, |chunk, share| chunk.ngpus = share);
    }
}

/// Parses seconds, or `h:m:s` in which any field may be empty.
fn parse_duration(text: &str) -> Result<DurationMs, ValueError> {
    let fields = text.split(':').map(|field| if field.is_empty() { "0" } else { field });
    let filled = fields.collect::<Vec<_>>().join(":");
    values::parse_time_limit(&filled)
        .map_err(|error| ValueError::new(error.kind, text, error.cause))
}

/// Parses a size. `K`, `M`, `G` and `T` are powers of 1024 in upper case and powers of 1000 in
/// lower case.
fn parse_size(text: &str) -> Result<ByteSize, ValueError> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix(['B', 'b']).unwrap_or(unit);
    let find_exponent = |letters: [&str; 5]| letters.iter().position(|letter| *letter == unit);
    let binary_scale =
        find_exponent(["", "K", "M", "G", "T"]).map(|exponent| 1024u64.pow(exponent as u32));
    let scale = binary_scale
        .or(find_exponent(["", "k", "m", "g", "t"]).map(|exponent| 1000u64.pow(exponent as u32)));
    let bytes = scale.and_then(|scale| values::parse_scaled_number(number, scale));
    bytes.map(ByteSize).ok_or_else(|| ValueError::new("size", text, "write it as 512M or 4G"))
}
