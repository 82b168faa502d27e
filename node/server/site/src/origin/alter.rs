//! `qalter` and `qmove`. An altered job is verified again with its owner's identity.

use std::sync::Arc;

use hansa_model::{
    Caller, DurationMs, JobId, JobRef, JobSpec, JobUpdate, OutputStream, RequestError, Role,
};

use super::depend::{log_dependencies, resolve_alteration};
use super::job_control::authorize_job_control;
use super::submit::{build_owner_identity, get_first_start, log_acceptance};
use super::{GridView, Origin};
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::record::JobCommand;
use crate::state::Job;

pub(crate) enum AlterResult {
    Applied {
        notes: Vec<String>,
    },
    /// The job is running, so its executor must agree to add `extension` to the requested walltime.
    NeedsExtension {
        job: JobId,
        extension: DurationMs,
    },
}

impl Origin {
    pub fn alter_job(
        &mut self,
        context: &mut LeaderContext<'_>,
        grid: GridView<'_>,

        caller: &Caller,
        job: &JobRef,
        update: JobUpdate,
    ) -> Result<AlterResult, RequestError> {
        let JobUpdate { expected_digest, new_spec: mut spec } = update;
        let id = authorize_job_control(context, caller, job)?;
        let view = context.state.find_job(id.number).filter(|_| id.kind.get_task_index().is_none());
        let view = view.ok_or_else(|| RequestError::WrongState(id.clone()))?;
        let (before, class) = (view.spec.clone(), view.class.clone());
        if spec == *before {
            return Ok(AlterResult::Applied { notes: Vec::new() });
        }
        if expected_digest != view.job.spec {
            return Err(RejectionCause::ConcurrentAlteration { job: id }.into());
        }
        let get_tasks = |spec: &JobSpec| spec.array.as_ref().map(|array| array.tasks.clone());
        if get_tasks(&spec) != get_tasks(&before) || spec.interactive != before.interactive {
            return Err(RequestError::from_invalid_value(
                "options",
                "a job's array indexes and interactive mode cannot be altered",
            ));
        }
        let has_run = view.count_granted() > 0 || view.job.holds.system;
        if has_run
            && spec.rerunnable != before.rerunnable
            && context.get_role(caller)? < Role::Operator
        {
            return Err(RequestError::Running { job: id, attribute: "Rerunable".into() });
        }
        if view.get_attempt(None).is_some() {
            spec.validate_options()?;
            let extension = check_running_job_update(&id, &before, &spec)?;
            if extension > DurationMs::ZERO {
                return Ok(AlterResult::NeedsExtension { job: id, extension });
            }
            if spec.name != before.name {
                // Keep the output paths, since the job is already writing to files with the old
                // name.
                let get_path = |stream| Some(before.get_output_path(&id, stream).into());
                (spec.files.stdout, spec.files.stderr) =
                    (get_path(OutputStream::Stdout), get_path(OutputStream::Stderr));
            }
            log_alteration(context, caller, &id, JobCommand::Alter { spec: Arc::new(spec), class });
            return Ok(AlterResult::Applied { notes: Vec::new() });
        }

        let owner = if class.owner.name == caller.name {
            caller.clone()
        } else {
            build_owner_identity(&class.owner.name, &spec)
        };
        if spec.recurrence != before.recurrence {
            spec.start_after =
                get_first_start(context, &JobSpec { start_after: None, ..spec.clone() })?;
        }
        let admitted = self.admit_job(context, grid, &owner, Some(&before), spec)?;
        let resolved =
            resolve_alteration(context, caller, id.number, &before.depend, &admitted.spec.depend)?;
        let (spec, class) = (admitted.spec.clone(), admitted.class.clone());
        log_alteration(context, caller, &id, JobCommand::Alter { spec, class });
        let is_delayed = |job: &Job| {
            job.details().retry_at.is_some()
                || job.tasks.as_ref().is_some_and(|tasks| tasks.get_next_retry().is_some())
        };
        if admitted.spec.files != before.files
            && context.state.jobs.get(&id.number).is_some_and(is_delayed)
        {
            self.reset_retries(context, id.number);
        }
        log_dependencies(context, id.number, resolved);
        Ok(AlterResult::Applied { notes: log_acceptance(context, &owner, admitted) })
    }
}

fn log_alteration(
    context: &mut LeaderContext<'_>,
    caller: &Caller,
    id: &JobId,
    command: JobCommand,
) {
    context.log_job_command(id.number, command);
    context.log_job_command(id.number, JobCommand::AddEvent(format!("altered by {}", caller.name)));
    if context.state.find_job(id.number).is_some_and(|view| view.class.owner.name != caller.name) {
        context.log_audit_entry(caller, format!("alter job {id}"));
    }
}

/// Checks that the change from `before` to `after` is allowed on a running job. Returns the
/// walltime increase.
fn check_running_job_update(
    id: &JobId,
    before: &JobSpec,
    after: &JobSpec,
) -> Result<DurationMs, RequestError> {
    let reject = |attribute: &str| {
        Err(RequestError::Running { job: id.clone(), attribute: attribute.into() })
    };
    let mut extended = before.clone();
    extended.request.walltime = after.request.walltime.max(before.request.walltime);
    if *after == extended {
        return Ok(after.request.walltime - before.request.walltime);
    }
    let renamed = JobSpec {
        name: after.name.clone(),
        account: after.account.clone(),
        mail: after.mail.clone(),
        ..before.clone()
    };
    if *after == renamed {
        Ok(DurationMs::ZERO)
    } else if after.queue != before.queue {
        Err(RequestError::WrongState(id.clone()))
    } else if after.request.chunks != before.request.chunks {
        reject("Resource_List.select")
    } else if after.request != before.request {
        reject("Resource_List")
    } else {
        reject("options")
    }
}
