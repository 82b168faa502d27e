//! Applies the origin's commands on a job, from submission until it moves to history.

use std::sync::Arc;

use hansa_model::{
    AttemptControl, AttemptId, AttemptPhase, ClaimId, ClassId, Digest, DurationMs,
    EquivalenceClass, Invariant, JobIdKind, JobNumber, JobSpec, JobStatus, SiteName,
    SuspensionTime, Version,
};

use super::tasks::ArrayProgress;
use super::{
    ApplyEffects, Attempt, Job, PendingDependency, SiteState, StateChange, StateError, StopReason,
    TaskKey,
};
use crate::StoreWrite;
use crate::record::JobCommand;

impl SiteState {
    pub(super) fn apply_job_command(
        &mut self,
        number: JobNumber,
        command: &JobCommand,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let timestamp = self.timestamp;
        effects.changes.push(StateChange::Job(number));
        match command {
            JobCommand::Submit { key, spec, class, payload, hold } => {
                if number != self.next_number {
                    let expected = self.next_number;
                    return Err(StateError::UnexpectedJobNumber { number, expected });
                }
                self.next_number = number.next();
                if let Some(key) = *key {
                    self.idempotency_keys.insert(timestamp, key, number);
                }
                self.payloads.add_reference(*payload, &());
                let (digest, class_id) = self.intern_spec_and_class(spec, class);
                let mut job = Job::new(digest, class_id, *payload, timestamp);
                job.holds.user = *hold;
                let task_count = spec.array.as_ref().map(|array| array.tasks.count());
                job.tasks = task_count.map(|count| Box::new(ArrayProgress::new(count.into())));
                self.jobs.insert(number, job);
            }
            JobCommand::Alter { spec, class } => {
                let before = self.get_job_mut(number).map(|job| (job.spec, job.class_id))?;
                let after = self.intern_spec_and_class(spec, class);
                self.release_spec_and_class(before);
                let job = self.get_job_mut(number)?;
                (job.spec, job.class_id) = after;
                if before.1 != after.1 && Invariant::SameRequest.is_enforced() {
                    effects.changes.push(StateChange::Dequeued(number, before.1));
                }
            }
            JobCommand::SetDependencies { pending_dependencies, awaited_count } => {
                let details = self.get_job_mut(number)?.details_mut();
                details.awaited_count = *awaited_count;
                let before = std::mem::replace(
                    &mut details.pending_dependencies,
                    pending_dependencies.clone(),
                );
                self.remove_dependency_edges(number, &before);
                self.dependents.extend(
                    pending_dependencies
                        .iter()
                        .map(|pending_dependency| (pending_dependency.target, number)),
                );
            }
            JobCommand::SatisfyDependencies(satisfied) => {
                let job = self.jobs.get_mut(&number).ok_or(StateError::UnknownJob(number))?;
                let pending_dependencies = &mut job.details_mut().pending_dependencies;
                pending_dependencies
                    .retain(|pending_dependency| !satisfied.contains(pending_dependency));
                for target in satisfied.iter().map(|pending_dependency| pending_dependency.target) {
                    if !pending_dependencies
                        .iter()
                        .any(|pending_dependency| pending_dependency.target == target)
                    {
                        self.dependents.remove(&(target, number));
                    }
                }
            }
            JobCommand::InvalidateRemoteDependency { dependency, cause } => {
                self.invalidate_remote_dependency(number, dependency, cause)?
            }
            JobCommand::UpdateRemoteDependencies { added, removed } => {
                self.update_remote_dependencies(number, added, removed)?
            }
            JobCommand::JoinRunOneGroup(group_id) => {
                let before =
                    self.get_job_mut(number)?.details_mut().run_one_group.replace(*group_id);
                if let Some(before) = before {
                    self.run_one_members.remove(&(before, number));
                }
                self.run_one_members.insert((*group_id, number));
            }
            JobCommand::Holds(holds) => self.get_job_mut(number)?.holds = *holds,
            JobCommand::Retry => {
                let job = self.get_job_mut(number)?;
                if let Some(tasks) = &mut job.tasks {
                    tasks.resume_all_tasks();
                }
                let details = job.details_mut();
                (details.error, details.retry_at) = (None, None);
            }
            JobCommand::TaskSucceeded(()) => {
                let tasks = self.get_array_progress_mut(number)?;
                (tasks.failed_count, tasks.first_undelivered) =
                    (tasks.failed_count.saturating_sub(1), None);
            }
            JobCommand::ResumeTasks(()) => {
                self.get_array_progress_mut(number)?.resume_due_tasks(timestamp)
            }
            JobCommand::Delete { id_kind, reason } => {
                self.delete_job(number, *id_kind, reason, effects)?
            }
            JobCommand::AddEvent(text) => {
                self.get_job_mut(number)?.record_event(timestamp, text.clone())
            }
            JobCommand::Grant { attempt, executor, claim } => {
                self.insert_attempt(attempt, executor, *claim, effects)?;
            }
        }
        Ok(())
    }

    fn intern_spec_and_class(
        &mut self,
        spec: &Arc<JobSpec>,
        class: &Arc<EquivalenceClass>,
    ) -> (Digest, ClassId) {
        let (digest, id) = (Digest::from_value(spec), class.compute_id());
        self.specs.add_reference(digest, spec);
        self.classes.add_reference(id, class);
        (digest, id)
    }

    fn release_spec_and_class(&mut self, (spec, class_id): (Digest, ClassId)) {
        self.specs.remove_reference(&spec);
        self.classes.remove_reference(&class_id);
    }

    fn remove_dependency_edges(
        &mut self,
        number: JobNumber,
        pending_dependencies: &[PendingDependency],
    ) {
        for pending_dependency in pending_dependencies {
            self.dependents.remove(&(pending_dependency.target, number));
        }
    }

    fn insert_attempt(
        &mut self,
        id: &AttemptId,
        executor: &SiteName,
        claim: Option<ClaimId>,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let task_key = TaskKey::from_job_id(&id.job);
        let view = self.get_job_view(task_key.number)?;
        let superseded = view.get_attempt(task_key.task);
        if !view.is_pending(task_key.task) && superseded.is_none_or(|attempt| attempt.id >= *id) {
            return Err(StateError::NotPending(id.clone()));
        }
        let stop_reason = superseded
            .and_then(|attempt| attempt.stop_reason.clone())
            .filter(|reason| *reason != StopReason::Rerun);
        let attempt = Attempt {
            id: id.clone(),
            executor: executor.clone(),
            claim,
            spec: view.spec.clone(),
            class: view.class.clone(),
            granted_at: self.timestamp,
            placed: None,
            phase: AttemptPhase::Preparing,
            started: None,
            control: AttemptControl { stop: stop_reason.is_some(), ..AttemptControl::default() },
            extension: DurationMs::ZERO,
            suspension: SuspensionTime::default(),
            checkpoint_failures: 0,
            stop_reason,
            blocked: None,
        };
        if let Some(position) = task_key.task.and_then(|index| view.get_task_position(index)) {
            self.get_array_progress_mut(task_key.number)?.remove_pending(position);
        }
        self.next_attempt = self.next_attempt.max(id.serial.saturating_add(1));
        let superseded = self.attempts.insert(task_key, attempt.into());
        effects
            .changes
            .extend(superseded.map(|attempt| StateChange::AttemptFinished(task_key, attempt)));
        Ok(())
    }

    fn delete_job(
        &mut self,
        number: JobNumber,
        id_kind: JobIdKind,
        reason: &str,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let view = self.get_job_view(number)?;
        let position = id_kind.get_task_index().and_then(|index| view.get_task_position(index));
        let task_keys = self.list_granted_task_keys(number, id_kind);
        for task_key in task_keys.iter().filter(|_| Invariant::DurableFlags.is_enforced()) {
            if let Some(attempt) = self.attempts.get_mut(task_key) {
                attempt.control.stop = true;
                attempt.stop_reason = Some(StopReason::Delete(reason.into()));
            }
        }
        let (timestamp, job) = (self.timestamp, self.get_job_mut(number)?);
        if id_kind.get_task_index().is_none()
            && (task_keys.is_empty() || Invariant::DurableFlags.is_enforced())
        {
            job.details_mut().deletion_reason = Some(reason.into());
            job.record_event(timestamp, reason.into());
        }
        if let Some(tasks) = &mut job.tasks {
            // Tasks deleted before they start get no history row, since there could be a million.
            let deleted_count = match position {
                Some(position) => tasks.remove_pending(position).into(),
                None => tasks.clear_pending() as u32,
            };
            tasks.finished_count += deleted_count;
            tasks.failed_count += deleted_count;
            if deleted_count > 0 {
                effects.changes.push(StateChange::TasksDeleted(TaskKey {
                    number,
                    task: id_kind.get_task_index(),
                }));
            }
        } else if task_keys.is_empty() {
            let status = self.get_job_view(number)?.build_final_status(None, None);
            return self.move_to_history(status, effects);
        }
        self.finish_array_if_complete(number, effects)
    }

    pub(super) fn get_array_progress_mut(
        &mut self,
        number: JobNumber,
    ) -> Result<&mut ArrayProgress, StateError> {
        self.get_job_mut(number)?.tasks.as_deref_mut().ok_or(StateError::NotAnArray(number))
    }

    /// Moves array `number` to history if all of its tasks have finished.
    pub(super) fn finish_array_if_complete(
        &mut self,
        number: JobNumber,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let view = self.get_job_view(number)?;
        if view.job.tasks.is_some() && view.count_pending() == 0 && view.count_granted() == 0 {
            self.move_to_history(view.build_final_status(None, None), effects)?;
        }
        Ok(())
    }

    /// Moves a job or a task to history.
    pub(super) fn move_to_history(
        &mut self,
        status: JobStatus,
        effects: &mut ApplyEffects,
    ) -> Result<(), StateError> {
        let number = status.id.number;
        let status = Box::new(status);
        effects.writes.push(StoreWrite::FinishedJob(status.clone()));
        if status.id.kind.get_task_index().is_some() {
            let can_store_undelivered = self.version > Version::FIRST;
            let tasks = self.get_array_progress_mut(number)?;
            tasks.finished_count += 1;
            tasks.failed_count += u32::from(!status.is_successful());
            let result = status.execution.as_ref().and_then(|last| last.result.as_ref());
            if can_store_undelivered
                && result.is_some_and(|result| result.stage_out_error.is_some())
            {
                tasks.first_undelivered =
                    tasks.first_undelivered.or(status.id.kind.get_task_index());
            }
            effects.changes.push(StateChange::Finished { status, job: None });
            return self.finish_array_if_complete(number, effects);
        }
        let job = self.jobs.remove(&number).ok_or(StateError::UnknownJob(number))?;
        self.release_spec_and_class((job.spec, job.class_id));
        self.release_payload(job.payload, effects);
        self.remove_dependency_edges(number, &job.details().pending_dependencies);
        self.remove_remote_dependent(number, &job.details().remote_dependencies);
        if let Some(group_id) = job.details().run_one_group {
            self.run_one_members.remove(&(group_id, number));
        }
        effects.changes.push(StateChange::Dequeued(number, job.class_id));
        effects.changes.push(StateChange::Finished { status, job: Some(Box::new(job)) });
        Ok(())
    }
}
