//! `hansa lint`: parses and verifies a job script without a server.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hansa_client::ProcessContext;
use hansa_directives::{
    Dialect, JobSource, ParseResult, QsubOperands, QsubOptions, RequestSummary,
};
use hansa_model::limits::MAX_SCRIPT_BYTES;
use hansa_model::{Caller, DurationMs, GroupName, JobSpec, Text, UserName};
use hansa_verifier::{Correction, Rejection, Verifier, verify_with_client_script};
use nix::unistd::{self, Group};
use serde::Serialize;

use crate::host::get_current_user;
use crate::input;
use crate::operator::config;
use crate::output::{self, FormatOptions, format_bytes, format_variant, print_line, print_notice};

#[derive(clap::Args)]
pub struct LintArgs {
    /// The job script; `-` is standard input
    script: PathBuf,
    /// Apply the verifier of this site policy to the job
    #[arg(long, value_name = "SITE.toml")]
    policy: Option<PathBuf>,
    /// Verify the job as this user instead of the current one
    #[arg(long, requires = "policy")]
    user: Option<UserName>,
    /// The groups of --user, starting with the primary group
    #[arg(long, value_delimiter = ',', requires = "user")]
    groups: Vec<GroupName>,
    #[command(flatten)]
    format: FormatOptions,
    /// Options of qsub, which override the script's directives
    #[arg(last = true)]
    options: Vec<String>,
}

#[derive(Default, Serialize)]
struct LintReport {
    verdict: LintResult,
    /// The verifier's reason codes for its corrections or rejection.
    reasons: Vec<Text>,
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    dialect: Option<Dialect>,
    #[serde(flatten)]
    job: Option<RequestSummary>,
    /// The steps after the first, for a LoadLeveler script.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    later_steps: Vec<RequestSummary>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "snake_case")]
enum LintResult {
    #[default]
    Accepted,
    Corrected,
    Rejected,
}

impl LintArgs {
    pub fn run_command(self) -> Result<()> {
        let verifier = self.policy.as_deref().map(config::load_and_validate_policy).transpose()?;
        let mut text = Vec::new();
        let read = input::open_input(&self.script)?
            .take(MAX_SCRIPT_BYTES as u64 + 1)
            .read_to_end(&mut text);
        read.with_context(|| format!("cannot read {}", self.script.display()))?;

        let mut report = LintReport::default();
        if let Err(error) =
            self.evaluate_script(&text, verifier.as_ref().map(|loaded| &loaded.1), &mut report)
        {
            let rejection = error.downcast_ref::<Rejection>();
            report.reasons =
                rejection.map(|rejection| rejection.reason.clone()).into_iter().collect();
            (report.verdict, report.error) = (LintResult::Rejected, Some(format!("{error:#}")));
        }
        for warning in report.warnings.iter() {
            print_notice(format!("hansa: {warning}"));
        }
        if self.format.json {
            output::print_json(&report)?;
        } else {
            for job in report.job.iter().chain(&report.later_steps) {
                print_line(format_summary(job))?;
            }
            print_line(format_variant(report.verdict))?;
        }
        match report.error {
            Some(cause) => bail!(cause),
            None => Ok(()),
        }
    }

    fn evaluate_script(
        &self,
        text: &[u8],
        site_verifier: Option<&Verifier>,
        report: &mut LintReport,
    ) -> Result<()> {
        let (options, operands) = QsubOptions::parse_arguments(&self.options)?;
        ensure!(matches!(operands, QsubOperands::None), "only options of qsub may follow --");
        let name = self.script.to_str().filter(|name| *name != "-");
        let ParseResult { dialect, jobs, warnings } = hansa_directives::parse_jobs(
            JobSource::Script { name, text },
            &options,
            &ProcessContext::new()?,
        )?;
        (report.dialect, report.warnings) = (Some(dialect), warnings);
        let mut summaries = Vec::new();
        for mut job in jobs {
            for correction in self
                .run_verifiers(site_verifier, &mut job.spec)?
                .into_iter()
                .filter(|correction| !correction.is_quiet)
            {
                report.verdict = LintResult::Corrected;
                report.reasons.push(correction.reason);
                report.warnings.push(correction.message);
            }
            summaries.push(RequestSummary::from_spec(&job.spec));
        }
        let mut summaries = summaries.into_iter();
        (report.job, report.later_steps) = (summaries.next(), summaries.collect());
        Ok(())
    }

    /// Runs the user's verifier and then the site's, in the same order as a submission.
    fn run_verifiers(
        &self,
        site_verifier: Option<&Verifier>,
        spec: &mut JobSpec,
    ) -> Result<Vec<Correction>> {
        let mut corrections = Vec::new();
        if let Some(script_path) =
            std::env::var_os("HANSA_VERIFIER").filter(|path| !path.is_empty())
        {
            corrections =
                verify_with_client_script(Path::new(&script_path), &self.build_caller()?, spec)?;
        }
        if let Some(site_verifier) = site_verifier {
            corrections.extend(site_verifier.verify_job(&self.build_caller()?, spec)?);
        }
        Ok(corrections)
    }

    fn build_caller(&self) -> Result<Caller> {
        if let Some(name) = self.user.clone() {
            return Ok(Caller::new(name, self.groups.clone()));
        }
        let ids = [unistd::getegid()].into_iter().chain(unistd::getgroups()?);
        let groups = ids.filter_map(|id| Group::from_gid(id).ok()??.name.parse().ok()).collect();
        Ok(Caller::new(get_current_user()?, groups))
    }
}

fn format_summary(job: &RequestSummary) -> String {
    let fields = [
        ("name", Some(job.name.to_string())),
        ("queue", job.queue.as_ref().map(ToString::to_string)),
        ("select", Some(job.select.clone())),
        ("place", Some(job.place.clone())),
        ("sites", job.sites.clone()),
        ("CPUs", Some(job.total_cpus.to_string())),
        ("GPUs", (job.total_gpus > 0).then(|| job.total_gpus.to_string())),
        ("memory", job.total_mem_bytes.map(format_bytes)),
        ("walltime", job.walltime_s.map(|seconds| DurationMs::from_secs(seconds).to_string())),
        ("tasks", job.array_tasks.map(|count| count.to_string())),
    ];
    output::format_fields(fields) + "\n"
}
