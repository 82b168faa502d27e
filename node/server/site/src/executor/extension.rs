//! Extends the walltime of runs. This site's policy binds every extension of a remote job,
//! regardless of the requester's role at the origin.

use hansa_model::{AttemptControl, AttemptId, DurationMs, EquivalenceClass, RequestError};

use super::Executor;
use super::error::ExtensionError;
use crate::context::LeaderContext;
use crate::record::SiteCommand;
use crate::state::Run;

impl Executor {
    /// Extends the walltime of a running job by `total` overall, but never across a deadline or a
    /// reservation.
    pub fn extend_run(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: &AttemptId,
        total: DurationMs,
    ) -> Result<(), ExtensionError> {
        let allocation_id = self.runs.get(attempt).and_then(|tracker| tracker.allocation_id);
        let (run, allocation_id) =
            context.state.runs.get(attempt).zip(allocation_id).ok_or(ExtensionError::NotRunning)?;
        if total <= run.control.extension {
            // The request is a repetition, and was charged the first time.
            return Ok(());
        }
        let quota_charge = run
            .assignment
            .is_remote
            .then(|| check_remote_extension(context, run, total))
            .transpose()?;
        let increment = total - run.control.extension;
        context.scheduler.check_extension(context.now.wall, allocation_id, increment)?;
        if let Some(command) = quota_charge {
            context.log_site_command(command);
        }
        self.merge_run_control(
            context,
            attempt,
            AttemptControl { extension: total, ..AttemptControl::default() },
        );
        Ok(())
    }
}

/// Checks that this site would accept the job of `run` with its walltime extended by `total`, and
/// that the owner's quota covers the increment. Returns the command that charges the quota.
fn check_remote_extension(
    context: &LeaderContext<'_>,
    run: &Run,
    total: DurationMs,
) -> Result<SiteCommand, ExtensionError> {
    let mut class = EquivalenceClass::clone(&run.assignment.class);
    class.request.walltime = class.request.walltime + total;
    class.request.validate_request()?;
    let verifier = context.verifier.as_ref().map_err(|error| Box::new(error.clone()))?;
    verifier.check_remote_job(&class).map_err(ExtensionError::RejectedByVerifier)?;

    let cpu_count = run.blocked.map_or_else(|| class.request.count_cpus(), |blocked| blocked.ncpus);
    let cpu_time = (total - run.control.extension).saturating_mul(cpu_count.max(1));
    let logged_charges = context.state.remote_extensions.get(&class.owner);
    context.check_extension_quota(logged_charges, [], cpu_time).map_err(RequestError::from)?;
    let expire_before = context.now.wall - context.get_policy().extensions.period;
    let command = SiteCommand::RemoteExtension { owner: class.owner, cpu_time, expire_before };
    context.check_version(&command)?;
    Ok(command)
}
