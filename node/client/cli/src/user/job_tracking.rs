//! Commands that track a job: `hansa why`, `logs`, `wait` and `redeliver`.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use hansa_api::{DetailLevel, JobFilter, StreamKind, WaitCondition};
use hansa_client::{Client, get_job_exit_code};
use hansa_model::{JobId, JobIdKind, JobRef, OutputStream};
use hansa_views::{Job, JobState, PendingExplanation, SiteReason};

use super::json_output::JsonOutputWriter;
use crate::output::{
    self, FormatOptions, TableRow, format_local_time, format_optional, format_variant, print_line,
    print_notice,
};

/// Only a job's origin supports a blocking wait, so `hansa wait` polls at any other site.
const REMOTE_POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct WhyArgs {
    job: JobRef,
    #[command(flatten)]
    format: FormatOptions,
}

impl WhyArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let explanation = PendingExplanation::from(client.explain_job(&self.job)?);
        if self.format.json {
            return output::print_json(&explanation);
        }
        let pending_reason = explanation.summary.strip_prefix(hansa_api::PENDING_COMMENT_PREFIX);
        let summary = match pending_reason.filter(|_| explanation.state == JobState::Running) {
            Some(reason) => &format!("the rest of its tasks wait: {reason}"),
            None => &explanation.summary,
        };
        print_line(format!(
            "{} is {}: {summary}",
            explanation.job,
            format_variant(explanation.state)
        ))?;
        if let Some(start) = explanation.estimated_start {
            print_line(format!("It may start at {}.", format_local_time(start)))?;
        }
        if explanation.sites.is_empty() {
            Ok(())
        } else {
            print_line("").and_then(|()| output::print_table(&explanation.sites))
        }
    }
}

impl TableRow for SiteReason {
    const COLUMNS: &[&str] = &["site", "may start", "reason"];

    fn format_cells(&self) -> Vec<String> {
        vec![
            self.site.clone(),
            format_optional(self.estimated_start.map(format_local_time)),
            self.reason.clone(),
        ]
    }
}

#[derive(clap::Args)]
pub struct LogsArgs {
    job: JobRef,
    /// Wait for the job to start, and keep printing until it ends
    #[arg(short, long)]
    follow: bool,
    /// Show standard error instead of standard output
    #[arg(short = 'e', long)]
    stderr: bool,
    /// Print one line of JSON, {"job", "channel", "text"}, for each chunk of output
    #[arg(long)]
    json: bool,
}

impl LogsArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let output_stream = if self.stderr { OutputStream::Stderr } else { OutputStream::Stdout };
        let mut writer = output::open_sanitized_stdout();
        if self.json {
            let job = client.get_job_status(&self.job)?.id;
            let mut json_writer = JsonOutputWriter::new(writer, &job, output_stream);
            client.copy_job_output(
                &self.job,
                output_stream,
                self.follow,
                &mut json_writer,
                print_warning,
            )?;
            json_writer.flush_pending()?;
        } else {
            client.copy_job_output(
                &self.job,
                output_stream,
                self.follow,
                &mut writer,
                print_warning,
            )?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct WaitArgs {
    #[arg(value_name = "JOB", required = true)]
    jobs: Vec<JobRef>,
    #[command(flatten)]
    format: FormatOptions,
}

impl WaitArgs {
    pub fn run_command(self, client: &mut Client) -> Result<ExitCode> {
        // Validate all ids first, so that a typo is reported before a long wait.
        let statuses =
            client.get_job_statuses(&self.jobs)?.into_iter().collect::<Result<Vec<_>, _>>()?;
        let (mut finished_jobs, mut code) = (Vec::new(), 0);
        let local_site = client.get_server_info()?.site;
        for mut status in statuses {
            let job = JobRef::from(status.id.clone());
            while !status.state.is_terminal() {
                status = if status.id.site == local_site {
                    client.wait_for_job_or_warn(&job, WaitCondition::Finished, print_warning)?
                } else {
                    thread::sleep(REMOTE_POLL_INTERVAL);
                    client.get_job_status(&job)?
                };
            }
            if code == 0 {
                code = get_job_exit_code(&status);
            }
            let job = Job::from(status);
            if self.format.json {
                finished_jobs.push(job);
            } else {
                print_line(format_job_result(&job))?;
            }
        }
        if self.format.json {
            output::print_json(&finished_jobs)?;
        }
        Ok(code.into())
    }
}

fn print_warning(message: &str) {
    print_notice(format!("hansa: {message}"));
}

fn format_job_result(job: &Job) -> String {
    let status = job.exit_status.map(|status| format!("exit status {status}"));
    let summary = job.comment.clone().or(status).unwrap_or_else(|| "it never ran".into());
    match &job.undelivered {
        Some(cause) if !summary.contains(cause) => format!("{}: {summary}; {cause}", job.id),
        _ => format!("{}: {summary}", job.id),
    }
}

#[derive(clap::Args)]
pub struct RedeliverArgs {
    /// A job, a task, or an array to retry all of its tasks whose stage-out failed
    job: JobRef,
}

impl RedeliverArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let id = client.get_job_status(&self.job)?.id;
        let jobs = if id.kind == JobIdKind::Array {
            find_tasks_with_failed_stage_out(client, &id)?
        } else {
            vec![id]
        };
        ensure!(!jobs.is_empty(), "no task of {} has a failed stage-out", self.job);
        let mut failure_count = 0;
        for job in &jobs {
            // The agent accepts the stream only after the transfer has succeeded.
            match client.open_job_stream(&job.clone().into(), None, StreamKind::Redeliver) {
                Ok(_) => print_line(format!("The files of {job} are home"))?,
                Err(error) if jobs.len() == 1 => return Err(error.into()),
                Err(error) => {
                    print_notice(format!("hansa: {job}: {error}"));
                    failure_count += 1;
                }
            }
        }
        ensure!(failure_count == 0, "stage-out failed for {failure_count} of {} tasks", jobs.len());
        Ok(())
    }
}

fn find_tasks_with_failed_stage_out(client: &mut Client, array: &JobId) -> Result<Vec<JobId>> {
    ensure!(
        array.site == client.get_server_info()?.site,
        "only {} can list the tasks of {array}",
        array.site
    );
    let filter = JobFilter {
        number: Some(array.number),
        include_tasks: true,
        include_finished: true,
        ..JobFilter::default()
    };
    let mut failed_tasks = Vec::new();
    for page in client.iter_job_pages(filter, DetailLevel::Basic) {
        for status in page?.statuses {
            let result = status.execution.and_then(|execution| execution.result);
            failed_tasks
                .extend(result.and_then(|result| result.stage_out_error).map(|_| status.id));
        }
    }
    Ok(failed_tasks)
}
