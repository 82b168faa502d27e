//! The origin role: the site as the only authority on the jobs submitted to it.

mod adverts;
mod alter;
mod changes;
mod comment;
mod commit;
mod depend;
mod feasibility;
mod file_agents;
mod grant;
mod job_control;
mod job_counts;
mod job_status;
mod late_result;
mod lease;
mod mail;
mod owner_checks;
mod pending;
mod recover;
mod remote_depend;
mod reservation_access;
mod retry;
mod site_selection;
mod staging;
mod start_estimates;
mod status;
mod submit;
mod vm_options;
mod wait;
mod watches;

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{ClaimId, ClassId, JobNumber, QueueName, SiteName, TimestampMs, UserName};
use hansa_protocol::AttemptTelemetry;

pub(crate) use self::alter::AlterResult;
pub(crate) use self::comment::{JobComment, get_origin_only_reason};
pub(crate) use self::commit::decide_stage_out_constraints;
pub(crate) use self::feasibility::Feasibility;
use self::file_agents::FileAgentState;
pub(crate) use self::grant::resend_grant;
pub(crate) use self::job_control::{authorize_job_control, delete_job};
use self::job_counts::JobCounts;
pub(crate) use self::job_status::add_telemetry;
pub(crate) use self::late_result::{handle_late_result, handle_stage_out_completed};
pub(crate) use self::lease::renew_lease;
use self::owner_checks::OwnerChecks;
use self::pending::GrantableJobs;
use self::remote_depend::RemoteDependencyPolls;
pub(crate) use self::reservation_access::START_TIME_TOLERANCE;
use self::retry::RetryState;
pub(crate) use self::retry::resume_tasks;
pub(crate) use self::submit::build_owner_identity;
pub(crate) use self::wait::WaitOptions;
use self::wait::WaitRegistry;
use self::watches::DependencyWatches;
use crate::context::LeaderContext;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::state::TaskKey;

/// The number of jobs that a new leader enqueues per batch. Each batch is sorted by class, for
/// cache locality of the jobs and their class queue.
const ENQUEUE_BATCH_SIZE: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Origin {
    /// The currently grantable jobs, by class.
    class_queues: BTreeMap<ClassId, GrantableJobs>,
    /// The classes whose queues have changed since they were last advertised.
    changed_classes: BTreeSet<ClassId>,
    /// The claims that current attempts have filled.
    filled_claims: BTreeMap<(SiteName, ClaimId), TaskKey>,
    last_telemetry: BTreeMap<TaskKey, LastTelemetry>,
    /// The attempt count and CPU count of each user in each queue, over all sites.
    granted_totals: BTreeMap<(QueueName, UserName), (u64, u64)>,
    job_counts: JobCounts,
    waiters: WaitRegistry,
    retries: RetryState,
    /// The jobs that are delayed or held after failed launches, or have such tasks.
    failing_jobs: BTreeSet<JobNumber>,
    file_agents: FileAgentState,
    owner_checks: OwnerChecks,
    dependency_polls: RemoteDependencyPolls,
    dependency_watches: DependencyWatches,
    /// The local classes for which each site, including this one, has a start estimate.
    estimated_classes: BTreeMap<SiteName, Vec<ClassId>>,
}

/// The last telemetry received for a current attempt.
#[derive(Clone, Copy)]
pub(crate) struct LastTelemetry {
    pub attempt_telemetry: AttemptTelemetry,
    /// The monotonic time at which the attempt's phase or transfer progress last changed.
    pub last_progress: TimestampMs,
}

/// Read-only access to the local nodes and the peer sites that can run the origin's jobs.
#[derive(Clone, Copy)]
pub(crate) struct GridView<'a> {
    executor: &'a Executor,
    federation: &'a Federation,
}

impl<'a> GridView<'a> {
    pub fn new(executor: &'a Executor, federation: &'a Federation) -> Self {
        Self { executor, federation }
    }
}

impl Origin {
    pub fn rebuild_origin_state(&mut self, context: &mut LeaderContext<'_>, grid: GridView<'_>) {
        self.owner_checks.start_registration_period(context);
        let task_keys: Vec<TaskKey> = context.state.attempts.keys().copied().collect();
        for task_key in task_keys {
            self.track_attempt(context, task_key);
        }
        let mut from = JobNumber::MIN;
        loop {
            let jobs = context.state.jobs.range(from..=JobNumber::MAX).take(ENQUEUE_BATCH_SIZE);
            let mut jobs: Vec<_> = jobs.map(|(&number, job)| (job.class_id, number)).collect();
            let Some(&(_, last)) = jobs.last() else { break };
            jobs.sort_unstable();
            for (_, number) in jobs {
                self.update_pending_count(context, grid, number);
            }
            from = last.next();
        }
        context.request_recovery_reports(context.intervals.resend);
    }

    pub fn class_queues(&self) -> &BTreeMap<ClassId, GrantableJobs> {
        &self.class_queues
    }

    pub fn last_telemetry(&self) -> &BTreeMap<TaskKey, LastTelemetry> {
        &self.last_telemetry
    }

    pub fn job_counts(&self) -> &JobCounts {
        &self.job_counts
    }

    pub fn failing_jobs(&self) -> &BTreeSet<JobNumber> {
        &self.failing_jobs
    }

    pub fn file_agents(&self) -> &FileAgentState {
        &self.file_agents
    }
}
