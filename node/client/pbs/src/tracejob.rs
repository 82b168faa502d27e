//! `tracejob`: prints a job's event history across sites.

use hansa_directives::getopt;
use hansa_model::{DurationMs, TimestampMs};

use crate::attributes::escape_control_characters;
use crate::clock::{format_local_time, get_current_time};
use crate::qstat::{format_kilobytes, get_current_usage};
use crate::{CommandError, CommandSession};

pub fn run_tracejob(session: &mut CommandSession, args: &[String]) -> Result<(), CommandError> {
    // `-v` is accepted and ignored: the output is always verbose.
    let arguments = getopt::parse_arguments(args, "n:v")?;
    let days = arguments.get_value('n').map(str::parse::<u64>).transpose();
    let days = days.map_err(|_| {
        CommandError::from_usage_message("illegal -n value: expected a number of days")
    })?;
    let since = days.map_or(TimestampMs(0), |days| {
        get_current_time() - DurationMs::from_secs(86_400).saturating_mul(days)
    });
    let jobs = session.parse_required_job_operands(&arguments.operands)?;
    for status in session.client.get_job_statuses(&jobs.ids)? {
        let status = match status {
            Ok(status) => status,
            Err(error) => {
                session.report_error(error);
                continue;
            }
        };
        let mut events: Vec<_> =
            status.events.iter().map(|event| (event.timestamp, event.text.clone())).collect();
        if let (Some(end), Some(code), Some(used)) =
            (status.finished_at, status.exit_status, get_current_usage(&status))
        {
            let (cput, mem, walltime) =
                (used.cpu_time, format_kilobytes(used.peak_mem), used.walltime);
            let record = format!(
                "Exit_status={code} resources_used.cput={cput} resources_used.mem={mem} \
                 resources_used.walltime={walltime}"
            );
            events.push((end, record));
        }
        session.print_line(format_args!("\nJob: {}\n", status.id))?;
        for (time, text) in events.into_iter().filter(|(time, _)| *time >= since) {
            session.print_line(format_args!(
                "{}  S    {}",
                format_local_time(time, "%m/%d/%Y %H:%M:%S"),
                escape_control_characters(&text)
            ))?;
        }
    }
    Ok(())
}
