//! Job control: `qdel`, `qhold`, `qrls`, `qsig` and `qrerun`.
//!
//! On a granted job each action is a durable flag that is sent with every retry of the grant. It
//! therefore works wherever the job runs, and takes effect even if the executor is currently
//! unreachable.

use hansa_api::JobAction;
use hansa_model::limits::MAX_SIGNALS_PER_ATTEMPT;
use hansa_model::vm::VmMode;
use hansa_model::{
    AttemptControl, AttemptPhase, Caller, Holds, JobId, JobIdKind, JobNumber, JobRef, RequestError,
    Role,
};

use super::Origin;
use super::depend::clear_dependencies;
use super::grant::resend_grant;
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::record::{AttemptCommand, JobCommand};
use crate::state::TaskKey;

/// Linux's last real-time signal.
const MAX_SIGNAL: u8 = 64;

impl Origin {
    pub fn apply_job_action(
        &mut self,
        context: &mut LeaderContext<'_>,
        caller: &Caller,
        job: &JobRef,
        action: JobAction,
    ) -> Result<(), RequestError> {
        let id = authorize_job_control(context, caller, job)?;
        let is_other_owner = context
            .state
            .find_job(id.number)
            .is_some_and(|view| view.class.owner.name != caller.name);
        let verb = match action {
            JobAction::Delete => {
                cancel_stage_outs(context, &id);
                delete_job(context, id.number, id.kind, format!("deleted by {}", caller.name));
                "delete"
            }
            JobAction::Hold(holds) => {
                self.set_holds(context, caller, &id, holds, true).map(|()| "hold")?
            }
            JobAction::Release(holds) => {
                self.set_holds(context, caller, &id, holds, false).map(|()| "release")?
            }
            JobAction::Signal(number) => signal_job(context, &id, number).map(|()| "signal")?,
            JobAction::Rerun => rerun_job(context, &id).map(|()| "rerun")?,
        };
        if is_other_owner {
            context.log_audit_entry(caller, format!("{verb} job {id}"));
        }

        Ok(())
    }

    fn set_holds(
        &mut self,
        context: &mut LeaderContext<'_>,
        caller: &Caller,
        id: &JobId,
        hold_types: Holds,
        is_held: bool,
    ) -> Result<(), RequestError> {
        if (hold_types.operator || hold_types.system) && context.get_role(caller)? < Role::Operator
        {
            return Err(RequestError::Unauthorized(
                "only an operator may change operator (o) and system (s) holds".into(),
            ));
        }
        let job = context.state.jobs.get(&id.number).filter(|_| id.kind.get_task_index().is_none());
        let job = job.ok_or_else(|| RequestError::WrongState(id.clone()))?;
        let update_flag =
            |current: bool, is_selected: bool| if is_selected { is_held } else { current };
        let holds = Holds {
            user: update_flag(job.holds.user, hold_types.user),
            operator: update_flag(job.holds.operator, hold_types.operator),
            system: update_flag(job.holds.system, hold_types.system),
        };
        let details = job.details();
        let has_deferred = job.tasks.as_ref().is_some_and(|tasks| tasks.has_deferred());
        let should_retry =
            !is_held && (details.error.is_some() || details.retry_at.is_some() || has_deferred);
        let clears_dependencies = !is_held && hold_types.system && details.has_dependencies();
        if holds == job.holds && !should_retry && !clears_dependencies {
            return Ok(());
        }
        context.log_job_command(id.number, JobCommand::Holds(holds));
        if should_retry {
            self.reset_retries(context, id.number);
        }
        if clears_dependencies {
            clear_dependencies(context, id.number);
        }
        if is_held {
            let mut task_keys = list_active_task_keys(context, id).unwrap_or_default();
            task_keys.retain(|task_key| {
                context
                    .state
                    .attempts
                    .get(task_key)
                    .is_some_and(|attempt| attempt.spec.checkpoint.is_some())
            });
            send_attempt_command(context, task_keys, &AttemptCommand::Checkpoint);
        }
        let verb = if is_held { "held" } else { "released" };
        context
            .log_job_command(id.number, JobCommand::AddEvent(format!("{verb} by {}", caller.name)));
        Ok(())
    }
}

/// Resolves `job` to an unfinished local job or task, and checks that `caller` may modify it.
pub(crate) fn authorize_job_control(
    context: &LeaderContext<'_>,
    caller: &Caller,
    job: &JobRef,
) -> Result<JobId, RequestError> {
    let id = context.resolve_job_id(job);
    if !context.is_local_site(&id.site) {
        return Err(if context.state.peers.contains_key(&id.site) {
            RequestError::Unauthorized(format!("only {} can change {id}", id.site))
        } else {
            RequestError::UnknownJob(id)
        });
    }
    let task = id.kind.get_task_index();
    let is_live = |view: &crate::state::JobView<'_>| match id.kind {
        JobIdKind::Job => true,
        JobIdKind::Array => view.job.tasks.is_some(),
        JobIdKind::Task(_) => view.is_pending(task) || view.get_attempt(task).is_some(),
    };
    let Some(view) = context.state.find_job(id.number).filter(is_live) else {
        return Err(RequestError::Finished(context.get_logged_status(&id)?.id));
    };
    let (id, owner) = (view.get_id(task), view.class.owner.name.clone());
    if owner != caller.name && context.get_role(caller)? < Role::Operator {
        return Err(RequestError::Unauthorized(format!("{id} belongs to {owner}")));
    }
    Ok(id)
}

/// Cancels the stage-out of each attempt of `id` whose processes have already exited.
fn cancel_stage_outs(context: &mut LeaderContext<'_>, id: &JobId) {
    for task_key in context.state.list_granted_task_keys(id.number, id.kind) {
        let is_staging_out = context.state.attempts.get(&task_key).is_some_and(|attempt| {
            attempt.phase.get_result().is_some() && !attempt.control.is_stage_out_cancelled()
        });
        if is_staging_out {
            context.log_attempt_command(
                task_key,
                AttemptCommand::Signal(AttemptControl::CANCEL_STAGE_OUT),
            );
        }
    }
}

pub(crate) fn delete_job(
    context: &mut LeaderContext<'_>,
    number: JobNumber,
    id_kind: JobIdKind,
    reason: String,
) {
    context.log_job_command(number, JobCommand::Delete { id_kind, reason });
    let details = context.state.jobs.get(&number).map(|job| job.details());
    if id_kind.get_task_index().is_some()
        && details.is_some_and(|details| details.error.is_some() || details.retry_at.is_some())
    {
        // The deleted task may be the one that blocked its array.
        context.log_job_command(number, JobCommand::Retry);
    }
    for task_key in context.state.list_granted_task_keys(number, id_kind) {
        resend_grant(context, task_key, context.intervals.resend);
    }
}

fn signal_job(context: &mut LeaderContext<'_>, id: &JobId, signal: u8) -> Result<(), RequestError> {
    if signal > MAX_SIGNAL {
        return Err(RequestError::from_invalid_value(
            "signal",
            format!("there is no signal {signal}"),
        ));
    }
    let task_keys = list_active_task_keys(context, id)?;
    let vm_mode =
        context.state.find_job(id.number).and_then(|view| view.spec.request.get_vm_mode());
    if matches!(vm_mode, Some(VmMode::ClusterMember(_))) {
        return Err(RejectionCause::SignalToClusterVm { job: id.clone() }.into());
    }
    let count_signals = |task_key| {
        context.state.attempts.get(task_key).map_or(0, |attempt| attempt.control.signals.len())
    };
    // The last signal entry is reserved for a delete.
    if task_keys.iter().any(|task_key| count_signals(task_key) + 1 >= MAX_SIGNALS_PER_ATTEMPT) {
        return Err(RequestError::from_exceeded_limit(
            "the number of signals to one job",
            MAX_SIGNALS_PER_ATTEMPT - 1,
        ));
    }
    send_attempt_command(context, task_keys, &AttemptCommand::Signal(signal));
    Ok(())
}

fn rerun_job(context: &mut LeaderContext<'_>, id: &JobId) -> Result<(), RequestError> {
    let task_keys = list_active_task_keys(context, id)?;
    if task_keys
        .iter()
        .filter_map(|task_key| context.state.attempts.get(task_key))
        .any(|attempt| !attempt.spec.rerunnable)
    {
        return Err(RequestError::NotRerunnable(id.clone()));
    }
    send_attempt_command(context, task_keys, &AttemptCommand::Rerun);
    Ok(())
}

fn list_active_task_keys(
    context: &LeaderContext<'_>,
    id: &JobId,
) -> Result<Vec<TaskKey>, RequestError> {
    let mut task_keys = context.state.list_granted_task_keys(id.number, id.kind);
    task_keys.retain(|task_key| {
        let phase = context.state.attempts.get(task_key).map(|attempt| &attempt.phase);
        matches!(phase, Some(AttemptPhase::Preparing | AttemptPhase::Running))
    });
    if task_keys.is_empty() { Err(RequestError::WrongState(id.clone())) } else { Ok(task_keys) }
}

fn send_attempt_command(
    context: &mut LeaderContext<'_>,
    task_keys: Vec<TaskKey>,
    command: &AttemptCommand,
) {
    for task_key in task_keys {
        context.log_attempt_command(task_key, command.clone());
        resend_grant(context, task_key, context.intervals.resend);
    }
}
