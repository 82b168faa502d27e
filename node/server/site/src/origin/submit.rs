//! `qsub`: verifies a job, then logs it. For a rejected job only the verifier result is logged.

use std::sync::Arc;

use hansa_api::{Response, Submission};
use hansa_model::{
    ByteSize, Caller, DurationMs, EquivalenceClass, Holds, JobId, JobIdKind, JobSpec, JobStatus,
    MailSpec, QueueName, RequestError, ResourceRequest, Text, TimestampMs, UserName, codec,
};
use hansa_scheduler::QueueCapacity;

use super::depend::{log_dependencies, resolve_dependencies};
use super::feasibility::{Feasibility, is_external_resource};
use super::reservation_access::{check_reservation_access, get_reservation_end_warning};
use super::site_selection::resolve_site_selection;
use super::staging::apply_staging_options;
use super::vm_options::apply_vm_options;
use super::{GridView, Origin};
use crate::VerifierLogEntry;
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::record::{JobCommand, SiteCommand};
use crate::state::Job;

/// The limit on encoded options: an agent sends all of its running jobs, with their options, to its
/// supervisor in one frame.
const MAX_SPEC_BYTES: usize = 32 << 10;
/// The minimum memory of a chunk. No program can start with less memory.
const MIN_CHUNK_MEMORY: ByteSize = ByteSize::from_mib(1);

/// A job that has passed verification.
pub(super) struct AdmittedJob {
    pub spec: Arc<JobSpec>,
    pub class: Arc<EquivalenceClass>,
    /// Messages for the user.
    pub notes: Vec<String>,
    /// Reason identifiers for the verifier log.
    reasons: Vec<Text>,
}

impl Origin {
    pub fn submit_job(
        &self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        caller: &Caller,
        submission: Submission,
    ) -> Result<Response, RequestError> {
        let Submission { idempotency_key, mut spec, payload, is_held } = submission;
        let kind = if spec.array.is_some() { JobIdKind::Array } else { JobIdKind::Job };
        let site = context.state.name.clone();
        if let Some(number) = context.state.idempotency_keys.get(idempotency_key) {
            return Ok(Response::Submitted { id: JobId { site, number, kind }, notes: Vec::new() });
        }
        let limit = context.get_policy().get_user_job_limit();
        if self.job_counts.get_owner_count(&caller.name) >= limit {
            return Err(RejectionCause::TooManyJobs { user: caller.name.clone(), limit }.into());
        }
        payload.validate_payload()?;
        context.record_user_groups(caller);
        spec.start_after = get_first_start(context, &spec)?;
        let admitted = self.admit_job(context, grid, caller, None, spec)?;
        let number = context.state.next_number;
        let resolved = resolve_dependencies(context, caller, number, &admitted.spec.depend)?;

        let payload = context.store_payload(&payload);
        let (spec, class) = (admitted.spec.clone(), admitted.class.clone());
        context.log_job_command(
            number,
            JobCommand::Submit { key: Some(idempotency_key), spec, class, payload, hold: is_held },
        );
        log_dependencies(context, number, resolved);
        let notes = log_acceptance(context, caller, admitted);
        Ok(Response::Submitted { id: JobId { site, number, kind }, notes })
    }

    /// Verifies `spec` as `owner`, and rejects a job that no site could ever run.
    pub(super) fn admit_job(
        &self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        owner: &Caller,
        before: Option<&JobSpec>,
        mut spec: JobSpec,
    ) -> Result<AdmittedJob, RequestError> {
        context.check_not_pool_account(&owner.name)?;
        if spec.interactive.is_some() {
            // A rerun would have no client attached.
            (spec.rerunnable, spec.rerun_after) = (false, None);
        }
        before.map_or_else(|| spec.validate_options(), |_| spec.request.validate_request())?;
        if before.is_none_or(|before| before.request.sites != spec.request.sites) {
            resolve_site_selection(context, grid, &mut spec.request.sites)?;
        }
        let has_explicit_walltime = spec.request.walltime != DurationMs::ZERO;
        let requested_queue =
            spec.queue.clone().or_else(|| context.get_policy().default_queue.clone());
        let verifier = context
            .verifier
            .as_ref()
            .map_err(|error| RequestError::BadPolicy(error.to_string()))?;
        let is_external =
            |queue: &QueueName, name: &str| is_external_resource(context, grid, queue, name);
        let verify_result = match before {
            Some(before) => verifier.verify_updated_job(owner, before, &mut spec, &is_external),
            None => verifier.verify_job_with_lookup(owner, &mut spec, &is_external),
        };
        let mut corrections = verify_result.map_err(|rejection| {
            log_rejection(context, owner, rejection.reason, rejection.error)
        })?;
        corrections.retain(|correction| !correction.is_quiet);
        let vm_warning = apply_vm_options(context, &mut spec, before)
            .map_err(|error| log_rejection(context, owner, "virtual-machine".into(), error))?;
        let staging_warning =
            apply_staging_options(context, &mut spec.files, before.map(|before| &before.files))
                .map_err(|error| log_rejection(context, owner, "staging-host".into(), error))?;
        check_memory(&spec.request, before.map(|before| &before.request))
            .map_err(|error| log_rejection(context, owner, "too-little-memory".into(), error))?;
        spec.validate_options()?;
        if codec::encode(&spec).len() - codec::encode(&spec.depend).len() > MAX_SPEC_BYTES {
            return Err(RequestError::from_exceeded_limit(
                "the list of options, excluding dependencies,",
                ByteSize(MAX_SPEC_BYTES as u64),
            ));
        }
        let class = context.build_class(&owner.name, &spec)?;
        check_reservation_access(context, owner, &class)?;
        let mut notes: Vec<_> = corrections
            .iter()
            .map(|correction| correction.message.clone())
            .chain(vm_warning)
            .chain(staging_warning)
            .collect();
        notes
            .extend(get_reservation_end_warning(context, &class).filter(|_| has_explicit_walltime));
        let MailSpec { on_abort, on_begin, on_end, .. } = spec.mail;
        if (on_abort || on_begin || on_end) && context.get_policy().mail.is_none() {
            notes.push("this site sends no mail".into());
        }
        if spec.checkpoint.as_ref().is_some_and(|checkpoint_spec| {
            !context.get_policy().execution.checkpoint.can_checkpoint(checkpoint_spec)
        }) {
            notes.push("this site has no checkpoint command; a job that writes its own checkpoint needs -W checkpoint_signal".into());
        }
        match self.check_feasibility(context, grid, &class, QueueCapacity::check_request_fits) {
            Feasibility::Feasible => {}
            Feasibility::Unknown(warning) => notes.push(warning),
            Feasibility::Infeasible(mut cause) => {
                if requested_queue != spec.queue {
                    cause += &format!(" (it would go to queue {})", class.queue);
                }
                return Err(log_rejection(
                    context,
                    owner,
                    "can never run".into(),
                    RequestError::CanNeverRun(cause),
                ));
            }
        }
        let reasons = corrections.into_iter().map(|correction| correction.reason).collect();
        Ok(AdmittedJob { spec: Arc::new(spec), class: Arc::new(class), notes, reasons })
    }

    /// Submits the next occurrence of a recurring job. Deleting one occurrence ends the series.
    pub(super) fn submit_next_occurrence(
        &self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,
        job: &Job,
        final_status: &JobStatus,
    ) {
        if final_status.spec.recurrence.is_none() || job.details().deletion_reason.is_some() {
            return;
        }
        let mut spec = JobSpec { depend: Vec::new(), ..(*final_status.spec).clone() };
        let (Ok(start), Ok(class), Some(payload)) = (
            get_first_start(context, &spec),
            context.build_class(&final_status.owner.name, &spec),
            context.get_payload(&job.payload),
        ) else {
            return;
        };
        spec.start_after = start;
        let admitted = self.admit_job(
            context,
            grid,
            &build_owner_identity(&final_status.owner.name, &spec),
            Some(&final_status.spec),
            spec.clone(),
        );
        let (spec, class, holds, remark) = match admitted {
            Ok(admitted) => (admitted.spec, admitted.class, job.holds, String::new()),
            Err(error) => {
                let holds = Holds { operator: true, ..job.holds };
                (Arc::new(spec), Arc::new(class), holds, format!(", and is held: {error}"))
            }
        };
        let (number, payload) = (context.state.next_number, context.store_payload(&payload));
        context.log_job_command(
            number,
            JobCommand::Submit { key: None, spec, class, payload, hold: false },
        );
        context.log_job_command(number, JobCommand::Holds(holds));
        context.log_job_command(
            number,
            JobCommand::AddEvent(format!("recurs after {}{remark}", final_status.id)),
        );
    }
}

fn log_rejection(
    context: &mut LeaderContext<'_>,
    caller: &Caller,
    reason: Text,
    error: RequestError,
) -> RequestError {
    log_verifier_result(context, caller, true, vec![reason]);
    error
}

/// Logs the verifier result of an accepted job. Returns the messages for the user.
pub(super) fn log_acceptance(
    context: &mut LeaderContext<'_>,
    caller: &Caller,
    admitted: AdmittedJob,
) -> Vec<String> {
    log_verifier_result(context, caller, false, admitted.reasons);
    admitted.notes
}

fn log_verifier_result(
    context: &mut LeaderContext<'_>,
    caller: &Caller,
    rejected: bool,
    reasons: Vec<Text>,
) {
    let entry = VerifierLogEntry {
        timestamp: context.now.wall,
        user: caller.name.clone(),
        rejected,
        reasons,
    };
    context.log_site_command(SiteCommand::VerifierLog(entry));
}

/// Returns the job's start time, or for a recurring job the first occurrence after it.
pub(super) fn get_first_start(
    context: &LeaderContext<'_>,
    spec: &JobSpec,
) -> Result<Option<TimestampMs>, RequestError> {
    let Some(rule) = &spec.recurrence else { return Ok(spec.start_after) };
    let after = spec.start_after.unwrap_or_default().max(context.now.wall);
    let next = context.environment.get_next_occurrence(rule, after);
    next.map(Some).map_err(|cause| RequestError::from_invalid_value("cron", cause))
}

/// Rejects a chunk below `MIN_CHUNK_MEMORY`, which is nearly always a number without a unit.
fn check_memory(
    request: &ResourceRequest,
    before: Option<&ResourceRequest>,
) -> Result<(), RequestError> {
    let is_unchanged = before.is_some_and(|before| before.chunks == request.chunks);
    let mut sizes = request.chunks.iter().map(|chunk| chunk.mem).filter(|_| !is_unchanged);
    let Some(ByteSize(bytes)) = sizes.find(|size| (ByteSize(1)..MIN_CHUNK_MEMORY).contains(size))
    else {
        return Ok(());
    };
    let cause = format!(
        "{bytes} bytes for a chunk is below the minimum of {MIN_CHUNK_MEMORY}; a number without \
         a unit means bytes, so write mb or gb after it"
    );
    Err(RequestError::from_invalid_value("Resource_List.mem", cause))
}

/// Reconstructs the identity of a job's owner from `spec`, to verify the job when the owner is not
/// the caller.
pub(crate) fn build_owner_identity(name: &UserName, spec: &JobSpec) -> Caller {
    Caller::new(name.clone(), spec.group.iter().cloned().collect())
}
