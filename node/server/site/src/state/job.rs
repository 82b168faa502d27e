//! The origin's representation of a job and its attempts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use hansa_model::codec::Since;
use hansa_model::{
    AttemptControl, AttemptId, AttemptPhase, BlockedResources, ClaimId, ClassId, Digest,
    DurationMs, EquivalenceClass, Holds, JobEvent, JobId, JobIdKind, JobNumber, JobSpec, JobState,
    RangeSet, SiteName, SuspensionTime, TimestampMs,
};
use hansa_protocol::{AttemptPlacement, DependencyCondition, RemoteDependency};
use serde::{Deserialize, Serialize};

use super::tasks::ArrayProgress;
use super::{SiteState, StateError, list_group_members};

/// The maximum number of events per job. A full event list keeps its first quarter and the latest
/// events.
const MAX_JOB_EVENTS: usize = 64;

/// An unfinished job at its origin. The struct is kept small, since a million jobs may be pending:
/// specs and classes are shared, and rarely used fields are boxed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub spec: Digest,
    pub class_id: ClassId,
    pub payload: Digest,
    pub submitted: TimestampMs,
    pub holds: Holds,
    pub tasks: Option<Box<ArrayProgress>>,
    details: Option<Box<JobDetails>>,
}

/// Fields that most jobs never use.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobDetails {
    pub modified: Option<TimestampMs>,
    /// The unsatisfied dependencies.
    pub pending_dependencies: Vec<PendingDependency>,
    /// The number of `before*` dependencies that other jobs have yet to declare.
    pub awaited_count: u32,
    /// The job's `runone` group, identified by its first job number.
    pub run_one_group: Option<JobNumber>,
    /// The number of earlier attempts that may have started.
    pub rerun_count: u32,
    /// `_retired_count` and `_retired_serial` counted failed launches in format version 1.
    _retired_count: u32,
    _retired_serial: u64,
    pub retry_at: Option<TimestampMs>,
    pub error: Option<String>,
    /// The reason that the job is being deleted.
    pub deletion_reason: Option<String>,
    pub events: Vec<JobEvent>,
    /// The unsatisfied dependencies on jobs of other sites.
    #[serde(with = "Since::<2>")]
    pub remote_dependencies: BTreeSet<RemoteDependency>,
    /// The dependencies on jobs of other sites whose target cannot be identified, each with the
    /// cause. They hold the job until they are removed, and no report resolves them.
    #[serde(with = "Since::<2>")]
    pub invalid_dependencies: BTreeMap<RemoteDependency, String>,
}

static EMPTY_DETAILS: JobDetails = JobDetails {
    modified: None,
    pending_dependencies: Vec::new(),
    awaited_count: 0,
    run_one_group: None,
    rerun_count: 0,
    _retired_count: 0,
    _retired_serial: 0,
    retry_at: None,
    error: None,
    deletion_reason: None,
    events: Vec::new(),
    remote_dependencies: BTreeSet::new(),
    invalid_dependencies: BTreeMap::new(),
};

/// A dependency on another job of this site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PendingDependency {
    pub target: TaskKey,
    pub condition: DependencyCondition,
}

/// Identifies a job or one array task: the unit that has at most one attempt at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TaskKey {
    pub number: JobNumber,
    pub task: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub id: AttemptId,
    pub executor: SiteName,
    /// The claim that the attempt fills, if it runs at another site.
    pub claim: Option<ClaimId>,
    /// The job's spec and class at the time of the grant.
    pub spec: Arc<JobSpec>,
    pub class: Arc<EquivalenceClass>,
    pub granted_at: TimestampMs,
    /// The attempt's placement. It is set by the executor's first status, which confirms that the
    /// grant was received.
    pub placed: Option<AttemptPlacement>,
    pub phase: AttemptPhase,
    pub started: Option<TimestampMs>,
    pub control: AttemptControl,
    pub extension: DurationMs,
    pub suspension: SuspensionTime,
    /// The number of failed checkpoints recorded in the job's history.
    pub checkpoint_failures: u32,
    pub stop_reason: Option<StopReason>,
    /// The resources that the attempt blocks, if they exceed its request.
    #[serde(with = "Since::<2>")]
    pub blocked: Option<BlockedResources>,
}

/// The reason that an attempt is being stopped. It determines the disposition when the attempt
/// ends.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum StopReason {
    Delete(String),
    Rerun,
}

impl TaskKey {
    pub fn from_job_id(id: &JobId) -> Self {
        Self { number: id.number, task: id.kind.get_task_index() }
    }

    /// Returns the key range of job or array `number` and all of its tasks.
    pub fn get_job_range(number: JobNumber) -> RangeInclusive<Self> {
        Self::from_job_number(number)..=Self { number, task: Some(u32::MAX) }
    }

    pub fn from_job_number(number: JobNumber) -> Self {
        Self { number, task: None }
    }
}

impl JobDetails {
    /// Whether any dependency is unsatisfied.
    pub fn has_dependencies(&self) -> bool {
        !self.pending_dependencies.is_empty()
            || self.has_remote_dependencies()
            || self.awaited_count > 0
    }

    /// Whether any dependency on a job of another site is unsatisfied or invalid.
    pub fn has_remote_dependencies(&self) -> bool {
        !self.remote_dependencies.is_empty() || !self.invalid_dependencies.is_empty()
    }
}

impl Job {
    pub fn new(spec: Digest, class_id: ClassId, payload: Digest, submitted: TimestampMs) -> Self {
        Self {
            spec,
            class_id,
            payload,
            submitted,
            holds: Holds::default(),
            tasks: None,
            details: None,
        }
    }

    pub fn details(&self) -> &JobDetails {
        self.details.as_deref().unwrap_or(&EMPTY_DETAILS)
    }

    pub fn details_mut(&mut self) -> &mut JobDetails {
        self.details.get_or_insert_with(|| Box::new(EMPTY_DETAILS.clone()))
    }

    pub fn record_event(&mut self, timestamp: TimestampMs, text: String) {
        let details = self.details_mut();
        if details.events.len() >= MAX_JOB_EVENTS {
            details.events.remove(MAX_JOB_EVENTS / 4);
        }
        details.modified = Some(timestamp);
        details.events.push(JobEvent { timestamp, text });
    }

    /// Returns the job's holds, plus the system hold implied by a dependency or an error.
    pub fn get_effective_holds(&self) -> Holds {
        let details = self.details();
        let is_blocked = details.has_dependencies() || details.error.is_some();
        Holds { system: self.holds.system || is_blocked, ..self.holds }
    }
}

/// A job with its spec and class resolved.
#[derive(Clone, Copy)]
pub(crate) struct JobView<'a> {
    pub state: &'a SiteState,
    pub number: JobNumber,
    pub job: &'a Job,
    pub spec: &'a Arc<JobSpec>,
    pub class: &'a Arc<EquivalenceClass>,
}

impl SiteState {
    pub fn find_job(&self, number: JobNumber) -> Option<JobView<'_>> {
        self.build_job_view(number, self.jobs.get(&number)?)
    }

    pub(super) fn get_job_view(&self, number: JobNumber) -> Result<JobView<'_>, StateError> {
        self.find_job(number).ok_or(StateError::UnknownJob(number))
    }

    pub(super) fn get_job_mut(&mut self, number: JobNumber) -> Result<&mut Job, StateError> {
        self.jobs.get_mut(&number).ok_or(StateError::UnknownJob(number))
    }

    pub fn iter_jobs(&self) -> impl Iterator<Item = JobView<'_>> {
        self.jobs
            .range(JobNumber::MIN..=JobNumber::MAX)
            .filter_map(|(&number, job)| self.build_job_view(number, job))
    }

    fn build_job_view<'a>(&'a self, number: JobNumber, job: &'a Job) -> Option<JobView<'a>> {
        let (spec, class) = (self.specs.get(&job.spec)?, self.classes.get(&job.class_id)?);
        Some(JobView { state: self, number, job, spec, class })
    }

    pub fn iter_job_attempts(
        &self,
        number: JobNumber,
    ) -> impl Iterator<Item = (&TaskKey, &Attempt)> {
        self.attempts
            .range(TaskKey::get_job_range(number))
            .map(|(task_key, attempt)| (task_key, &**attempt))
    }

    /// Returns the keys that have an attempt, within a job, an array or one task.
    pub fn list_granted_task_keys(&self, number: JobNumber, id_kind: JobIdKind) -> Vec<TaskKey> {
        let task = id_kind.get_task_index().map(|index| TaskKey { number, task: Some(index) });
        let task_keys = task.map_or(TaskKey::get_job_range(number), |task| task..=task);
        self.attempts.range(task_keys).map(|(task_key, _)| *task_key).collect()
    }

    /// Returns the jobs that have a pending dependency on any of `targets`.
    pub fn find_dependents(&self, targets: &RangeInclusive<TaskKey>) -> BTreeSet<JobNumber> {
        let pending_dependencies = self
            .dependents
            .range((*targets.start(), JobNumber::MIN)..=(*targets.end(), JobNumber::MAX));
        pending_dependencies.map(|&(_, dependent)| dependent).collect()
    }

    /// Returns attempt `id` if it is its job's current attempt and was granted to `executor`.
    pub fn find_current_attempt(&self, id: &AttemptId, executor: &SiteName) -> Option<&Attempt> {
        let attempt = self.attempts.get(&TaskKey::from_job_id(&id.job))?;
        (attempt.id == *id && attempt.executor == *executor).then_some(attempt)
    }
}

impl<'a> JobView<'a> {
    pub fn get_id(&self, task: Option<u32>) -> JobId {
        let job_kind = if self.job.tasks.is_some() { JobIdKind::Array } else { JobIdKind::Job };
        let kind = task.map_or(job_kind, JobIdKind::Task);
        JobId { site: self.state.name.clone(), number: self.number, kind }
    }

    pub fn get_attempt(&self, task: Option<u32>) -> Option<&'a Attempt> {
        Some(self.state.attempts.get(&TaskKey { number: self.number, task })?)
    }

    pub fn get_task_position(&self, index: u32) -> Option<u64> {
        self.spec.array.as_ref()?.tasks.get_position(index).map(u64::from)
    }

    /// Whether the job or `task` has no attempt and has not finished.
    pub fn is_pending(&self, task: Option<u32>) -> bool {
        match (&self.job.tasks, task) {
            (None, None) => self.get_attempt(None).is_none(),
            (Some(tasks), Some(index)) => {
                self.get_task_position(index).is_some_and(|position| tasks.is_pending(position))
            }
            _ => false,
        }
    }

    pub fn count_pending(&self) -> u64 {
        self.job
            .tasks
            .as_ref()
            .map_or_else(|| self.is_pending(None).into(), |tasks| tasks.count_pending())
    }

    /// Returns the number of current attempts.
    pub fn count_granted(&self) -> u64 {
        let total = self.spec.array.as_ref().map_or(1, |array| array.tasks.count());
        let finished_count = self.job.tasks.as_ref().map_or(0, |tasks| tasks.finished_count);
        u64::from(total - finished_count) - self.count_pending()
    }

    /// Returns the index of the task to grant next.
    pub fn get_next_task(&self) -> Option<u32> {
        let position = self.job.tasks.as_ref()?.waiting.first()?;
        self.spec.array.as_ref()?.tasks.get_index(position.try_into().ok()?)
    }

    pub fn get_earliest_start(&self) -> Option<TimestampMs> {
        self.spec.start_after.max(self.job.details().retry_at)
    }

    /// Returns another member of the job's `runone` group that has an attempt.
    pub fn find_running_sibling(&self) -> Option<JobNumber> {
        let run_one_members =
            list_group_members(&self.state.run_one_members, self.job.details().run_one_group?);
        let is_running =
            |&sibling: &JobNumber| self.state.iter_job_attempts(sibling).next().is_some();
        run_one_members.into_iter().filter(|&sibling| sibling != self.number).find(is_running)
    }

    /// Returns the number of attempts that could be granted at `now`.
    pub fn count_grantable(&self, now: TimestampMs) -> u64 {
        let is_blocked = self.job.get_effective_holds().is_any_set()
            || self.get_earliest_start().is_some_and(|start| start > now)
            || self.state.is_awaiting_reports(self.number)
            || self.find_running_sibling().is_some();
        let limit = self.spec.array.as_ref().and_then(|array| array.limit);
        let remaining_limit =
            limit.map_or(u64::MAX, |limit| u64::from(limit).saturating_sub(self.count_granted()));
        let ready_count =
            self.job.tasks.as_ref().map_or(self.count_pending(), |tasks| tasks.waiting.len());
        if is_blocked { 0 } else { ready_count.min(remaining_limit) }
    }

    /// Whether the job or one of its tasks is delayed or held after a failed launch.
    pub fn is_failing(&self, now: TimestampMs) -> bool {
        let details = self.job.details();
        details.error.is_some()
            || details.retry_at.is_some_and(|time| time > now)
            || self.job.tasks.as_ref().is_some_and(|tasks| tasks.has_deferred())
    }

    /// Returns the launch error for which the job, `task` or one of the array's tasks is held.
    pub fn get_error(&self, task: Option<u32>) -> Option<&'a String> {
        let deferred = self.job.tasks.as_ref().map(|tasks| &tasks.deferred);
        let deferred = deferred.filter(|deferred| match task {
            Some(index) => self
                .get_task_position(index)
                .is_some_and(|position| deferred.held.contains(position)),
            None => !deferred.held.is_empty(),
        });
        let error = deferred.map(|deferred| self.get_task_cause(task).unwrap_or(&deferred.error));
        self.job.details().error.as_ref().or(error)
    }

    /// Returns the cause of the last failed launch of a delayed or held `task`.
    pub fn get_task_cause(&self, task: Option<u32>) -> Option<&'a String> {
        self.job.tasks.as_ref()?.deferred.causes.get(&self.get_task_position(task?)?)
    }

    /// `Held` or `Waiting`, if a failed launch has deferred the task, or all of the array's tasks.
    pub fn get_deferral(&self, task: Option<u32>) -> Option<JobState> {
        let tasks = self.job.tasks.as_ref().filter(|tasks| tasks.has_deferred())?;
        let contains_task = |ranges: &RangeSet| match task {
            Some(index) => {
                self.get_task_position(index).is_some_and(|position| ranges.contains(position))
            }
            None => tasks.waiting.is_empty() && !ranges.is_empty(),
        };
        let waiting = contains_task(&tasks.deferred.delayed).then_some(JobState::Waiting);
        waiting.or(contains_task(&tasks.deferred.held).then_some(JobState::Held))
    }
}
