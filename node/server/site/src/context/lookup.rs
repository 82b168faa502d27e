//! Lookups in the replicated state, the policy and the job history.

use std::sync::Arc;

use hansa_model::policy::{Policy, QueueKind};
use hansa_model::{
    AttemptId, Caller, CallerScope, Digest, EquivalenceClass, Holds, JobId, JobIdKind, JobRef,
    JobSpec, JobState, JobStatus, NodeName, Payload, Placement, QueueName, RequestError, Role,
    SiteName, UserId, UserName, Version, codec,
};
use hansa_protocol::AttemptRange;
use serde::Serialize;

use super::LeaderContext;
use crate::StatusQuery;
use crate::error::RejectionCause;
use crate::state::{Peer, Reservation, TaskKey, VirtualCluster};

impl LeaderContext<'_> {
    pub fn resolve_job_id(&self, job: &JobRef) -> JobId {
        let id = job.to_job_id(&self.state.name);
        JobId { site: self.resolve_site_name(&id.site).clone(), ..id }
    }

    /// Expands a site `name` that is truncated at its first dot, as `qstat` prints it.
    pub fn resolve_site_name<'a>(&'a self, name: &'a SiteName) -> &'a SiteName {
        if self.is_local_site(name) || self.state.peers.contains_key(name) {
            return name;
        }
        let mut sites = [&self.state.name].into_iter().chain(self.state.peers.keys());
        sites.find(|site| site.as_str().split('.').next() == Some(name.as_str())).unwrap_or(name)
    }

    pub fn is_local_site(&self, site: &SiteName) -> bool {
        *site == self.state.name
    }

    pub fn get_policy(&self) -> &Arc<Policy> {
        self.state.get_policy()
    }

    pub fn get_role(&self, caller: &Caller) -> Result<Role, RequestError> {
        // A remote job's account needs no access of its own: `users.map` admitted the job.
        let is_remote_job = matches!(caller.scope, CallerScope::RemoteJob(_));
        let role = self.get_policy().get_role(caller).or(is_remote_job.then_some(Role::User));
        role.ok_or_else(|| {
            let name = &caller.name;
            RequestError::Unauthorized(match self.verifier.as_ref() {
                Ok(_) => format!("{name} may not use this site"),
                Err(_) => format!(
                    "{name} may not use this site until an operator replaces its stored policy, \
                     which this release cannot parse"
                ),
            })
        })
    }

    /// Rejects a `request` that the site's format version, and therefore some replica, cannot
    /// encode.
    pub fn check_version(&self, request: &impl Serialize) -> Result<(), RequestError> {
        codec::check_version(request, self.state.version)
            .or_else(|error| self.require_version(error.required))
    }

    /// Fails if the site's format version is below `required`.
    pub fn require_version(&self, required: Version) -> Result<(), RequestError> {
        let available = self.state.version;
        if available >= required {
            return Ok(());
        }
        let site = self.state.name.clone();
        Err(RejectionCause::SiteVersionTooOld { site, required, available }.into())
    }

    /// Rejects a pool account as the `owner` of a job, a reservation or a token, which could
    /// outlive the account's lease.
    pub fn check_not_pool_account(&self, owner: &UserName) -> Result<(), RequestError> {
        if !self.get_policy().is_pool_account(owner) {
            return Ok(());
        }
        Err(RequestError::Unauthorized(format!(
            "{owner} is a pool account, which cannot own a job, a reservation or a token"
        )))
    }

    pub fn get_queue_kind(&self, queue: &QueueName) -> QueueKind {
        self.get_policy().queues.get(queue).map(|queue| queue.kind).unwrap_or_default()
    }

    /// Whether other sites may run the pending jobs of `queue`.
    pub fn is_queue_exported(&self, queue: &QueueName) -> bool {
        self.get_queue_kind(queue).is_exported()
    }

    pub fn get_peer(&self, site: &SiteName) -> Result<&Peer, RequestError> {
        self.state.peers.get(site).ok_or_else(|| RequestError::UnknownSite(site.clone()))
    }

    pub fn get_payload(&self, digest: &Digest) -> Option<Arc<Payload>> {
        self.environment.get_payload(digest).or_else(|| self.state.find_unstored_payload(digest))
    }

    /// Returns the history row of a job, an array or a task.
    pub fn get_history_row(&self, task_key: TaskKey) -> Option<JobStatus> {
        let unstored = self.state.iter_unstored_history(task_key..=task_key).next().cloned();
        unstored.or_else(|| self.environment.get_finished_job(task_key.number, task_key.task))
    }

    /// Returns the status of a local job from the replicated state, without leader-only fields.
    pub fn get_logged_status(&self, id: &JobId) -> Result<JobStatus, RequestError> {
        let (task_key, now) = (TaskKey::from_job_id(id), self.now.wall);
        let status = match self.state.find_job(id.number) {
            Some(view) if !view.get_state(task_key.task, now).is_terminal() => {
                Some(view.build_status(task_key.task, now))
            }
            Some(view) => self.get_finished_task_status(&view.build_status(None, now), task_key),
            None => {
                self.get_history_row(TaskKey::from_job_number(id.number)).and_then(|job_status| {
                    match task_key.task {
                        Some(_) => self.get_finished_task_status(&job_status, task_key),
                        None => Some(job_status),
                    }
                })
            }
        };
        let matches_id =
            |status: &JobStatus| id.kind != JobIdKind::Array || status.id.kind == JobIdKind::Array;
        status.filter(matches_id).ok_or_else(|| RequestError::UnknownJob(id.clone()))
    }

    /// Returns the status of a finished task of `array`. A task without a history row never
    /// started, unless its row may have been pruned, in which case it is unknown.
    pub fn get_finished_task_status(
        &self,
        array: &JobStatus,
        task_key: TaskKey,
    ) -> Option<JobStatus> {
        let index = task_key.task?;
        array.spec.array.as_ref()?.tasks.get_position(index)?;
        let row = self.get_history_row(task_key);
        let is_within_retention = self
            .get_policy()
            .history
            .keep
            .is_none_or(|retention| array.submitted_at + retention > self.now.wall);
        if row.is_none() && (!is_within_retention || array.tasks?.failed == 0) {
            return None;
        }
        let mut status = row.unwrap_or_else(|| JobStatus {
            id: JobId { kind: JobIdKind::Task(index), ..array.id.clone() },
            holds: Holds::default(),
            finished_at: Some(array.modified_at),
            exit_status: None,
            comment: Some("deleted before it started".into()),
            error: None,
            run_count: 0,
            tasks: None,
            events: Vec::new(),
            ..array.clone()
        });
        status.state =
            if array.state.is_terminal() { JobState::Finished } else { JobState::SubjobFinished };
        Some(status)
    }

    pub fn get_job_id(&self, task_key: TaskKey) -> JobId {
        let kind = task_key.task.map_or(JobIdKind::Job, JobIdKind::Task);
        let build_fallback_id =
            || JobId { site: self.state.name.clone(), number: task_key.number, kind };
        self.state
            .find_job(task_key.number)
            .map_or_else(build_fallback_id, |view| view.get_id(task_key.task))
    }

    /// Whether `caller` may read the job's script, environment and output. Only the owner and
    /// operators may.
    pub fn can_read_job(&self, caller: &Caller, status: &JobStatus) -> bool {
        let is_owner = match &caller.scope {
            CallerScope::Job(job) => *job == status.id,
            scope => scope.acts_for_account() && status.owner.name == caller.name,
        };
        is_owner || self.get_policy().get_role(caller) == Some(Role::Operator)
    }

    pub fn build_class(
        &self,
        owner: &UserName,
        spec: &JobSpec,
    ) -> Result<EquivalenceClass, RequestError> {
        let build_no_queue_error =
            || RequestError::Rejected("specify a queue: the site has no default_queue".into());
        Ok(EquivalenceClass {
            owner: UserId { name: owner.clone(), site: self.state.name.clone() },
            group: spec.group.clone(),
            project: spec.project.clone(),
            queue: spec.queue.clone().ok_or_else(build_no_queue_error)?,
            priority: spec.priority,
            request: spec.request.clone(),
            file_access: self.get_policy().get_file_access(&spec.files),
            has_stage_in: spec.has_stage_in(),
            version: codec::get_required_version(spec),
        })
    }

    pub fn find_cluster(&self, queue: &QueueName) -> Option<(&Reservation, &VirtualCluster)> {
        let reservation = self.state.reservations.get(&queue.to_reservation_number()?)?;
        Some((reservation, reservation.cluster.as_ref()?))
    }

    pub fn list_task_keys_at_executor(&self, executor: &SiteName) -> Vec<TaskKey> {
        let attempts =
            self.state.attempts.iter().filter(|(_, attempt)| attempt.executor == *executor);
        attempts.map(|(task_key, _)| *task_key).collect()
    }

    /// Whether `node` is among the nodes of `attempt`. True if this site has no record of the
    /// attempt, which its origin then accepts only if it is the job's latest and ran here.
    pub fn has_attempt_node(&self, attempt: &AttemptId, node: &NodeName) -> bool {
        let contains_node =
            |placement: &Placement| placement.iter().any(|slice| slice.node == *node);
        if let Some(run) = self.state.runs.get(attempt) {
            return contains_node(&run.assignment.placement);
        }
        if self.is_local_site(&attempt.job.site) {
            let execution =
                self.get_logged_status(&attempt.job).ok().and_then(|status| status.execution);
            let execution = execution.filter(|execution| execution.attempt == *attempt);
            return execution.is_none_or(|execution| contains_node(&execution.placement));
        }
        let (origin, range) = (attempt.job.site.clone(), AttemptRange::from_attempt(attempt));
        let statuses =
            self.environment.get_final_statuses(&StatusQuery { origin, range, limit: 1 });
        statuses.iter().all(|status| contains_node(&status.placement.placement))
    }

    pub fn list_origin_runs(&self, origin: &SiteName) -> Vec<AttemptId> {
        self.state.runs.keys().filter(|attempt| attempt.job.site == *origin).cloned().collect()
    }
}
