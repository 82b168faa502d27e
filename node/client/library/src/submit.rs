//! Submits the jobs of one script: a single job, or the steps of a LoadLeveler script.

use hansa_api::{DetailLevel, JobAction, JobFilter};
use hansa_directives::ParsedJob;
use hansa_model::policy::GlobPattern;
use hansa_model::{Dependency, DependencyKind, Holds, JobId, JobRef};

use crate::{Client, ClientError, SubmitResponse};

impl Client {
    /// Submits `jobs`. Multiple steps are submitted held and then released, so that none has
    /// started if the site rejects a later one.
    pub fn submit_jobs(
        &mut self,
        jobs: Vec<ParsedJob>,
    ) -> Result<Vec<SubmitResponse>, ClientError> {
        let is_multi_step = jobs.len() > 1;
        let (mut steps, mut to_release) = (Vec::<SubmitResponse>::new(), Vec::new());
        for job in jobs {
            let needs_release = is_multi_step && !job.hold;
            match self.submit_step(job, &steps, is_multi_step) {
                Ok(step) => {
                    to_release.extend(needs_release.then(|| JobRef::from(step.id.clone())));
                    steps.push(step);
                }
                Err(error) => {
                    let submitted: Vec<_> = steps.into_iter().map(|step| step.id.into()).collect();
                    self.apply_job_action(&submitted, JobAction::Delete)?;
                    return Err(error);
                }
            }
        }
        self.apply_job_action(&to_release, JobAction::Release(Holds::USER))?;
        Ok(steps)
    }

    fn submit_step(
        &mut self,
        mut job: ParsedJob,
        previous_steps: &[SubmitResponse],
        hold: bool,
    ) -> Result<SubmitResponse, ClientError> {
        let after_step = |&(kind, step): &(_, usize)| {
            Some(Dependency::Job(kind, previous_steps.get(step)?.id.clone().into()))
        };
        job.spec.depend.extend(job.step_dependencies.iter().filter_map(after_step));
        if !job.name_dependencies.is_empty() {
            let owner_filter =
                JobFilter { owners: vec![self.get_server_info()?.caller], ..JobFilter::default() };
            for page in self.iter_job_pages(owner_filter, DetailLevel::Summary) {
                let mut rows = page?.rows;
                rows.retain(|row| GlobPattern::matches_any(&job.name_dependencies, &row.name));
                let after = |id: JobId| Dependency::Job(DependencyKind::AfterAny, id.into());
                job.spec.depend.extend(rows.into_iter().map(|row| after(row.id)));
            }
        }
        self.submit_job(job.spec, job.payload, hold || job.hold)
    }
}

/// Parses a signal number, or a signal name with or without the `SIG` prefix.
pub fn parse_signal(text: &str) -> Option<u8> {
    let upper = text.to_ascii_uppercase();
    let by_name = format!("SIG{}", upper.strip_prefix("SIG").unwrap_or(&upper))
        .parse::<nix::sys::signal::Signal>();
    by_name.ok().map(|signal| signal as u8).or(text.parse().ok()).filter(|number| *number <= 64)
}
