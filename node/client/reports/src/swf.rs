//! Exports a site's history in the Standard Workload Format (SWF), which `hansa sim` and other
//! simulators read.

use std::collections::BTreeMap;
use std::fmt::Write;

use hansa_api::{AttemptRow, TimeRange};
use hansa_client::{Client, ClientError};
use hansa_model::{DurationMs, TimestampMs};

/// Assigns SWF ids to names, starting at 1, in order of first appearance.
#[derive(Default)]
struct IdTable<'a>(BTreeMap<&'a str, i64>);

impl<'a> IdTable<'a> {
    fn get_or_assign_id(&mut self, name: &'a str) -> i64 {
        let next_id = self.0.len() as i64 + 1;
        *self.0.entry(name).or_insert(next_id)
    }
}

/// Exports the attempts in `time_range`. A remote job's submit time is unknown, so its start time
/// is used.
pub fn export_swf(client: &mut Client, time_range: TimeRange) -> Result<String, ClientError> {
    let mut attempts = client.list_attempts(time_range)?;
    let site = client.get_server_info()?.site;
    // Local jobs may have run on larger remote sites, and SWF readers drop jobs wider than
    // `MaxProcs`.
    let local_cpu_count = client.list_nodes()?.iter().map(|node| u64::from(node.ncpus)).sum();
    let ncpus = attempts.iter().map(|row| row.ncpus).fold(local_cpu_count, u64::max);
    let get_start_time = |row: &AttemptRow| row.ended_at - row.walltime;
    let get_submit_time = |row: &AttemptRow| row.submitted_at.unwrap_or(get_start_time(row));
    attempts.sort_by_key(get_submit_time);
    let first_submit_time = attempts.first().map_or(TimestampMs(0), get_submit_time);
    let (count, start) = (attempts.len(), first_submit_time.as_secs());
    let mut text = format!(
        "; Version: 2.2\n; Installation: {site}\n; MaxRecords: {count}\n; UnixStartTime: {start}\n\
         ; MaxProcs: {ncpus}\n; Note: a group is a project, and a partition is the site that ran the job\n"
    );
    let [mut users, mut projects, mut queues, mut sites] = <[IdTable<'_>; 4]>::default();
    let to_i64 = |number: u64| i64::try_from(number).unwrap_or(i64::MAX);
    // Round up to at least 1 s, because readers drop records with a zero run time.
    let to_seconds = |duration: DurationMs| to_i64(duration.0.div_ceil(1000).max(1));
    for (number, row) in (1..).zip(&attempts) {
        let per_cpu = |amount: u64| to_i64(amount / row.ncpus.max(1));
        let fields = [
            number,
            to_i64(get_submit_time(row).duration_since(first_submit_time).as_secs()),
            row.submitted_at.map_or(-1, |submit_time| {
                to_i64(get_start_time(row).duration_since(submit_time).as_secs())
            }),
            to_seconds(row.walltime),
            to_i64(row.ncpus),
            per_cpu(row.cpu_time.as_secs()),
            per_cpu(row.peak_mem.0 >> 10),
            to_i64(row.ncpus),
            to_seconds(row.requested_walltime),
            per_cpu(row.mem.0 >> 10),
            (row.exit_status == Some(0)).into(),
            users.get_or_assign_id(&row.key.owner),
            row.key.project.as_deref().map_or(-1, |project| projects.get_or_assign_id(project)),
            -1,
            queues.get_or_assign_id(&row.key.queue),
            sites.get_or_assign_id(&row.key.exec_site),
            -1,
            -1,
        ];
        _ = writeln!(text, "{}", fields.map(|field| field.to_string()).join(" "));
    }
    Ok(text)
}
