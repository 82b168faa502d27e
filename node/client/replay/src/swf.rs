//! Parses logs in the Standard Workload Format of the Parallel Workloads Archive.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;
use hansa_model::limits::MAX_DURATION;
use hansa_model::{
    ByteSize, Caller, Chunk, DurationMs, Hardware, JobSpec, ResourceRequest, TimestampMs,
};

use crate::workload::{WorkloadJob, record_dropped_job};
use crate::{ReplayError, Workload};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// Time 0 of a log: midnight UTC on Monday, 1 January 2001.
const LOG_START_TIME: TimestampMs = TimestampMs::from_secs(978_307_200);
/// Node memory is large and job memory small, so that only CPUs constrain scheduling.
const MEM_PER_CPU: ByteSize = ByteSize::from_mib(1 << 10);
const JOB_MEM: ByteSize = ByteSize::from_mib(1);

/// The fields of one log line that a replay uses.
struct SwfRecord {
    line: u64,
    submitted: DurationMs,
    runtime: DurationMs,
    class: SwfJobClass,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SwfJobClass {
    user: i64,
    group: i64,
    cpu_count: u32,
    estimate: DurationMs,
}

impl Workload {
    /// Reads a plain or gzip-compressed log. Its machine is modelled as one node with all
    /// processors.
    pub fn from_swf(path: &Path) -> Result<Self, ReplayError> {
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
        let mut workload = Self::new(name.trim_end_matches(".gz").trim_end_matches(".swf").into());
        let read = open_log(path).and_then(|log| workload.read_lines(log));
        let (records, max_procs) =
            read.map_err(|cause| ReplayError::Unreadable { path: path.into(), cause })?;
        let ncpus = max_procs.unwrap_or_else(|| {
            let max_cpu_count =
                records.iter().map(|record| record.class.cpu_count).max().unwrap_or(0);
            let note = format!(
                "no MaxProcs header, so the machine has the {max_cpu_count} CPUs of the widest job"
            );
            workload.notes.push(note);
            max_cpu_count
        });
        let hardware = Hardware {
            ncpus,
            mem: MEM_PER_CPU.saturating_mul(ncpus.into()),
            ..Hardware::default()
        };
        workload.nodes.push((parse_name("pool"), hardware));

        let mut submissions = BTreeMap::new();
        for SwfRecord { line, submitted, runtime, class } in records {
            if class.cpu_count > ncpus {
                record_dropped_job(&mut workload.dropped, "wider than the machine", || {
                    format!("line {line}")
                });
                continue;
            }
            let submission = submissions
                .entry(class)
                .or_insert_with(|| Arc::new(build_submission(class)))
                .clone();
            workload.jobs.push(WorkloadJob {
                submitted: LOG_START_TIME + submitted,
                runtime,
                submission,
            });
        }
        workload.validate_and_sort_jobs()
    }

    /// Returns the usable records, and the processor count if the header has one.
    fn read_lines(&mut self, mut log: impl BufRead) -> io::Result<(Vec<SwfRecord>, Option<u32>)> {
        let (mut records, mut processors, mut bytes) = (Vec::new(), None, Vec::new());
        for line in 1.. {
            bytes.clear();
            match log.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? as u64 {
                0 => break,
                MAX_LINE_BYTES => {
                    return Err(io::Error::other(format!("line {line} is over 1 MiB long")));
                }
                _ => {}
            }
            // Header comments contain names in arbitrary encodings.
            let text = String::from_utf8_lossy(&bytes);
            let text = text.trim_start_matches('\u{feff}');
            let (fields, comment) = text.split_once(';').unwrap_or((text, ""));
            processors = processors.or_else(|| parse_max_procs(comment));
            match fields.trim() {
                "" => {}
                fields => match parse_record(line, fields) {
                    Ok(record) => records.push(record),
                    Err(cause) => {
                        record_dropped_job(&mut self.dropped, cause, || format!("line {line}"))
                    }
                },
            }
        }
        Ok((records, processors))
    }
}

fn open_log(path: &Path) -> io::Result<Box<dyn BufRead>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    Ok(if is_gzip { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(file) })
}

fn parse_max_procs(comment: &str) -> Option<u32> {
    let (_, value) =
        comment.split_once(':').filter(|pair| pair.0.trim().eq_ignore_ascii_case("MaxProcs"))?;
    u32::try_from(parse_number(value.split_whitespace().next()?)?).ok().filter(|&count| count > 0)
}

/// Parses a number, truncating decimals: some logs have them, although the format's unit is the
/// whole second.
fn parse_number(text: &str) -> Option<i64> {
    let decimal =
        || text.parse::<f64>().ok().filter(|value| value.is_finite()).map(|value| value as i64);
    text.parse().ok().or_else(decimal)
}

fn parse_record(line: u64, text: &str) -> Result<SwfRecord, &'static str> {
    let mut tokens = text.split_whitespace();
    let fields: [Option<&str>; 13] = std::array::from_fn(|_| tokens.next());
    let column = |column: usize| fields[column - 1].and_then(parse_number);
    let [Some(submitted), Some(runtime), Some(allocated), Some(requested), Some(estimate)] =
        [2, 4, 5, 8, 9].map(column)
    else {
        return Err("not a record of nine or more numbers");
    };
    let parse_duration =
        |seconds: i64, min, cause| match DurationMs::from_secs(seconds.unsigned_abs()) {
            _ if seconds < min => Err(cause),
            duration if duration > MAX_DURATION => Err("a time of over 100 years"),
            duration => Ok(duration),
        };
    let cpu_count = if requested > 0 { requested } else { allocated };
    let cpu_count = u32::try_from(cpu_count.min(u32::MAX.into())).ok().filter(|&count| count > 0);
    let cpu_count = cpu_count.ok_or("no processors")?;
    let (runtime, estimate) =
        (parse_duration(runtime, 1, "no runtime")?, parse_duration(estimate, 1, "no estimate")?);
    let class = SwfJobClass {
        user: column(12).unwrap_or(-1),
        group: column(13).unwrap_or(-1),
        cpu_count,
        estimate,
    };
    Ok(SwfRecord {
        line,
        submitted: parse_duration(submitted, 0, "no submit time")?,
        runtime: runtime.min(estimate),
        class,
    })
}

fn build_submission(class: SwfJobClass) -> (Caller, JobSpec) {
    let (name, group) = (format!("u{}", class.user), format!("g{}", class.group));
    let caller = Caller::new(parse_name(&name), vec![parse_name(&group)]);
    let chunks = vec![Chunk { ncpus: class.cpu_count, mem: JOB_MEM, ..Chunk::default() }];
    let request =
        ResourceRequest { chunks, walltime: class.estimate, ..ResourceRequest::default() };
    (caller, JobSpec { request, ..JobSpec::default() })
}

pub(crate) fn parse_name<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().expect("the generated name is valid")
}
