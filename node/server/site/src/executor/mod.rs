//! The executor role: the site as the only authority on its own nodes.

mod accounts;
mod advert_quota;
mod agents;
mod attribution;
mod back_pressure;
mod claims;
mod cluster_vms;
mod error;
mod extension;
mod launch;
mod launch_failures;
mod pool_accounts;
mod pool_cleanup;
mod preempt;
mod reconcile;
mod recovery_report;
mod remote_adverts;
mod report;
mod schedule;
mod start_estimates;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hansa_model::{
    AttemptControl, AttemptId, ClaimId, NodeName, QueueName, SiteName, Telemetry, TimestampMs,
    UserId, UserName,
};
use hansa_scheduler::{AllocationId, QueueCapacity};

use self::agents::AgentSession;
pub(crate) use self::agents::list_attempts_on_node;
use self::back_pressure::StageOutBacklogs;
use self::claims::Claim;
pub(crate) use self::cluster_vms::derive_mac_address;
pub(crate) use self::launch::{forward_lease, get_max_allocation_end};
use self::launch_failures::LaunchFailureTracker;
use self::pool_accounts::ClaimedAccounts;
use self::pool_cleanup::CleanupFailures;
pub(crate) use self::reconcile::{handle_late_result_ack, list_unfinished_launches};
use self::remote_adverts::RemoteQueue;
pub(crate) use self::remote_adverts::map_remote_class;
use crate::context::{LeaderContext, WallClockTimer};

#[derive(Default)]
pub(crate) struct Executor {
    agents: BTreeMap<NodeName, AgentSession>,
    runs: BTreeMap<AttemptId, RunTracker>,
    /// The open claims. They are not logged, so a leader change closes them all.
    claims: BTreeMap<ClaimId, Claim>,
    claim_count: u64,
    /// The cached capacity of each queue, with the monotonic time at which it was computed. It is
    /// filled through `&self`.
    capacities: RefCell<BTreeMap<QueueName, (TimestampMs, Arc<QueueCapacity>)>>,
    launch_failures: LaunchFailureTracker,
    stage_outs: StageOutBacklogs,
    /// The accounts that a node has validated for remote jobs, and that have had no launch failure
    /// since.
    checked_accounts: BTreeSet<UserName>,
    claimed_accounts: ClaimedAccounts,
    cleanup_failures: CleanupFailures,
    remote_queues: BTreeMap<SiteName, RemoteQueue>,
    /// The users charged since usage was last published.
    charged_users: BTreeSet<UserId>,
    /// Whether a node's availability was updated since `take_availability_change` was last called.
    has_availability_change: bool,
    /// Whether the capacities were invalidated since `take_capacity_change` was last called.
    has_capacity_change: bool,
}

/// The leader's in-memory state of a run, in addition to the logged state.
struct RunTracker {
    /// The run's scheduler allocation, until its processes have exited.
    allocation_id: Option<AllocationId>,
    /// For each node launch, the control that the node's agent has acknowledged, or `None` until
    /// the agent has the launch.
    acknowledged_controls: Vec<Option<AttemptControl>>,
    /// For each node launch, the control last sent to the agent. A control is resent only by a
    /// timer or on agent registration.
    sent_controls: Vec<Option<AttemptControl>>,
    telemetry: Telemetry,
    /// Whether the run is counted in its origin's stage-out backlog.
    is_staging_out: bool,
}

impl Executor {
    pub fn rebuild_executor_state(&mut self, context: &mut LeaderContext<'_>) {
        for node in context.state.nodes.keys().cloned().collect::<Vec<_>>() {
            self.handle_agent_down(context, &node);
        }
        for (number, reservation) in context.state.reservations.clone() {
            context.set_wall_clock_timer(
                WallClockTimer::ReservationEnd(number),
                reservation.get_end_time(),
            );
            context.scheduler.add_reservation(
                number,
                &reservation.request,
                reservation.placement,
                reservation.start,
            );
        }
        for attempt in context.state.runs.keys().cloned().collect::<Vec<_>>() {
            self.track_run(context, &attempt, None);
        }
        self.update_account_leases(context);
    }

    pub fn agents(&self) -> &BTreeMap<NodeName, AgentSession> {
        &self.agents
    }

    pub fn launch_failures(&self) -> &LaunchFailureTracker {
        &self.launch_failures
    }

    pub fn stage_outs(&self) -> &StageOutBacklogs {
        &self.stage_outs
    }
}
