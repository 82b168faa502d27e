//! `hansa jobs`: lists jobs or shows their details.

use std::io::{self, BufWriter, Write};

use anyhow::{Result, ensure};
use hansa_api::{DetailLevel, JobFilter};
use hansa_client::Client;
use hansa_model::{DurationMs, JobRef, JobState, JobStatus, JobSummary, QueueName, UserName};
use hansa_views::{Job, TaskCounts};
use serde::Serializer;
use serde::ser::SerializeSeq;

use crate::output::{
    self, FormatOptions, TableRow, format_bytes, format_local_time, format_optional,
    format_variant, print_line,
};

#[derive(clap::Args)]
pub struct JobsArgs {
    /// Show the details of these jobs, including finished ones
    #[arg(value_name = "JOB", conflicts_with_all = ["users", "queues", "states"])]
    jobs: Vec<JobRef>,
    /// Include finished jobs
    #[arg(short, long)]
    all: bool,
    /// List each array's tasks after it
    #[arg(short, long)]
    tasks: bool,
    /// Only jobs of these users
    #[arg(short, long = "user", value_name = "USER", value_delimiter = ',')]
    users: Vec<UserName>,
    /// Only jobs in these queues
    #[arg(short, long = "queue", value_name = "QUEUE", value_delimiter = ',')]
    queues: Vec<QueueName>,
    /// Only jobs in these states
    #[arg(short, long = "state", value_name = "STATE", value_delimiter = ',', ignore_case = true)]
    states: Vec<StateFilter>,
    #[command(flatten)]
    format: FormatOptions,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum StateFilter {
    Queued,
    Held,
    Waiting,
    Running,
    Suspended,
    Exiting,
    Finished,
}

impl StateFilter {
    fn to_job_states(self) -> &'static [JobState] {
        match self {
            Self::Queued => &[JobState::Queued],
            Self::Held => &[JobState::Held],
            Self::Waiting => &[JobState::Waiting],
            Self::Running => &[JobState::Running, JobState::ArrayBegun],
            Self::Suspended => &[JobState::Suspended],
            Self::Exiting => &[JobState::Exiting],
            Self::Finished => &[JobState::Finished, JobState::SubjobFinished],
        }
    }
}

impl JobsArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        let named_jobs: Vec<JobStatus> =
            client.get_job_statuses(&self.jobs)?.into_iter().collect::<Result<_, _>>()?;
        if !named_jobs.is_empty() && !self.tasks {
            let jobs: Vec<Job> = named_jobs.into_iter().map(Job::from).collect();
            if self.format.json {
                return output::print_json(&jobs);
            }
            return print_line(
                jobs.iter().map(format_job_details).collect::<Vec<_>>().join("\n\n"),
            );
        }
        let filters = self.build_filters(client, &named_jobs)?;
        if self.format.json {
            return stream_json(client, filters);
        }
        let mut rows = Vec::new();
        for filter in filters {
            for page in client.iter_job_pages(filter, DetailLevel::Summary) {
                rows.extend(page?.rows);
            }
        }
        output::print_table(&rows)
    }

    fn build_filters(
        &self,
        client: &mut Client,
        named_jobs: &[JobStatus],
    ) -> Result<Vec<JobFilter>> {
        let filter = JobFilter {
            owners: self.users.clone(),
            queues: self.queues.clone(),
            states: self.states.iter().flat_map(|state| state.to_job_states()).copied().collect(),
            include_finished: self.all
                || !named_jobs.is_empty()
                || self.states.contains(&StateFilter::Finished),
            include_tasks: self.tasks,
            ..JobFilter::default()
        };
        if named_jobs.is_empty() {
            return Ok(vec![filter]);
        }
        let local_site = client.get_server_info()?.site;
        let build_job_filter = |JobStatus { id, .. }: &JobStatus| {
            ensure!(id.site == local_site, "only {} can list the tasks of {id}", id.site);
            Ok(JobFilter { number: Some(id.number), ..filter.clone() })
        };
        named_jobs.iter().map(build_job_filter).collect()
    }
}

/// Prints the jobs as a JSON array, one page at a time, so that memory use does not grow with their
/// number.
fn stream_json(client: &mut Client, filters: Vec<JobFilter>) -> Result<()> {
    let mut writer = BufWriter::new(io::stdout().lock());
    let mut serializer = serde_json::Serializer::pretty(&mut writer);
    let mut list = serializer.serialize_seq(None)?;
    for filter in filters {
        for page in client.iter_job_pages(filter, DetailLevel::Full) {
            let jobs = page?.statuses.into_iter().map(Job::from);
            for job in jobs {
                list.serialize_element(&job)?;
            }
        }
    }
    list.end()?;
    writeln!(writer)?;
    Ok(writer.flush()?)
}

impl TableRow for JobSummary {
    const COLUMNS: &[&str] = &["id", "name", "owner", "queue", "state", "site", "cpu time", "exit"];

    fn format_cells(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.name.to_string(),
            self.owner.to_string(),
            format_optional(self.queue.as_ref()),
            format_variant(hansa_views::JobState::from(self.state)),
            format_optional(self.exec_site.as_ref()),
            format_optional(self.cpu_time),
            format_optional(self.exit_status),
        ]
    }
}

fn format_job_details(job: &Job) -> String {
    let format_list = |items: &[String]| Some(items.join(", ")).filter(|text| !text.is_empty());
    let to_duration = |seconds: f64| DurationMs::from_secs(seconds as u64);
    let resources = job.resources.iter().map(|(name, value)| format!(", {name}={value}"));
    let (walltime, resources) =
        (DurationMs::from_secs(job.walltime_s), resources.collect::<String>());
    let request = format!("{}, place={}, walltime={walltime}{resources}", job.select, job.place);
    let usage = job.usage.map(|usage| {
        let (wall, cpu) = (to_duration(usage.walltime_s), to_duration(usage.cpu_time_s));
        format!("{wall} walltime, {cpu} CPU time, {} memory", format_bytes(usage.peak_mem_bytes))
    });
    let tasks = job.tasks.map(|TaskCounts { queued, running, exiting, done, failed }| {
        format!("{queued} queued, {} running, {done} done ({failed} failed)", running + exiting)
    });
    let transfer_progress = job
        .transfer
        .map(|transfer| [transfer.done_bytes, transfer.total_bytes].map(format_bytes).join(" of "));
    let fields = [
        ("job", Some(format!("{} ({})", job.id, job.name))),
        ("owner", Some(job.owner.clone())),
        ("queue", job.queue.clone()),
        ("project", job.project.clone()),
        ("state", Some(format_variant(job.state))),
        (
            "unreachable",
            job.unreachable_since.map(|time| format!("last heard {}", format_local_time(time))),
        ),
        ("holds", format_list(&job.holds)),
        ("depends on", format_list(&job.depend)),
        ("request", Some(request)),
        ("site list", job.sites.clone()),
        ("tasks", tasks),
        ("submitted", Some(format_local_time(job.submitted))),
        ("may start", job.estimated_start.map(format_local_time)),
        ("started", job.started.map(format_local_time)),
        ("start kind", job.start_kind.map(format_variant)),
        ("finished", job.finished.map(format_local_time)),
        ("site", job.exec_site.clone()),
        ("nodes", format_list(&job.nodes)),
        ("account", job.account.clone()),
        ("runs", (job.run_count > 1).then(|| job.run_count.to_string())),
        ("copied", transfer_progress),
        ("used", usage),
        ("exit status", job.exit_status.map(|status| status.to_string())),
        ("comment", job.comment.clone()),
        ("error", job.error.clone()),
        ("undelivered", job.undelivered.clone()),
        ("stdout", Some(job.stdout.clone()).filter(|path| !path.is_empty())),
        ("stderr", Some(job.stderr.clone()).filter(|path| *path != job.stdout)),
    ];
    output::format_fields(fields)
}
