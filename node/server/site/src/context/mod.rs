//! The data and the operations that all of the leader's components share.

mod extension_quota;
mod lookup;
mod peer_sessions;
mod publication;
mod recovery;
mod timers;
mod user_groups;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use hansa_api::{AuditEntry, RpcResult, ServerToAgentMessage};
use hansa_model::{
    AttemptId, Caller, ClockReading, Digest, DurationMs, JobId, JobNumber, NodeName, Payload,
    SiteName, TimestampMs, escape_controls,
};
use hansa_protocol::{AttemptRange, PeerMessage};
use hansa_scheduler::Scheduler;
use hansa_verifier::Verifier;

pub(crate) use self::peer_sessions::PeerSession;
use self::peer_sessions::PeerSessions;
use self::timers::TimerQueue;
pub(crate) use self::timers::{Timer, WallClockTimer};
pub(crate) use self::user_groups::copy_user_groups;
use crate::error::StoredPolicyError;
use crate::record::{AttemptCommand, Command, JobCommand, RunCommand, SiteCommand};
use crate::replicated_state::ReplicatedState;
use crate::state::TaskKey;
use crate::{LogRecord, RequestId, RetryIntervals, SiteEnvironment, SiteOutput};

/// The part of [`LeaderContext`] that persists between events. It is not replicated.
pub(crate) struct LeaderContextState {
    intervals: RetryIntervals,
    random: fastrand::Rng,
    elected_at: ClockReading,
    clock: ClockReading,
    verifier: Result<Verifier, StoredPolicyError>,
    scheduler: Scheduler,
    timers: TimerQueue<Timer>,
    wall_clock_timers: TimerQueue<WallClockTimer>,
    peer_sessions: PeerSessions,
    last_published: Option<TimestampMs>,
    unreported_ranges: BTreeMap<SiteName, AttemptRange>,
    loopback: VecDeque<PeerMessage>,
    dispatch_outputs: Vec<SiteOutput>,
    outputs: Vec<SiteOutput>,
}

/// The replicated state, the clock and the shared services, borrowed for one event.
///
/// It gives no access to the origin, the executor or the federation component.
pub(crate) struct LeaderContext<'a> {
    pub state: &'a mut ReplicatedState,
    pub environment: &'a dyn SiteEnvironment,
    pub now: ClockReading,
    /// When this replica became the leader.
    pub elected_at: ClockReading,
    pub intervals: &'a RetryIntervals,
    pub random: &'a mut fastrand::Rng,
    /// The verifier, or the error from loading the stored policy.
    pub verifier: &'a mut Result<Verifier, StoredPolicyError>,
    pub scheduler: &'a mut Scheduler,
    pub timers: &'a mut TimerQueue<Timer>,
    pub wall_clock_timers: &'a mut TimerQueue<WallClockTimer>,
    pub peer_sessions: &'a mut PeerSessions,
    /// The monotonic time at which this site last published its record.
    pub last_published: &'a mut Option<TimestampMs>,
    /// During recovery, the remaining attempt range of each executor that has sent a partial
    /// report.
    pub unreported_ranges: &'a mut BTreeMap<SiteName, AttemptRange>,
    /// Messages from this site to itself.
    loopback: &'a mut VecDeque<PeerMessage>,
    /// Dispatch messages, sent after the batch's adverts so that no executor acts on a count that a
    /// grant has made stale.
    dispatch_outputs: &'a mut Vec<SiteOutput>,
    pub outputs: &'a mut Vec<SiteOutput>,
}

impl LeaderContextState {
    pub fn new(
        state: &ReplicatedState,
        now: ClockReading,
        intervals: RetryIntervals,
        seed: u64,
    ) -> Self {
        let verifier = Verifier::from_accepted_policy(state.name.clone(), &state.policy);
        let mut scheduler = Scheduler::new(state.name.clone(), state.get_policy().clone());
        copy_user_groups(state, &mut scheduler);
        scheduler.set_plugin(verifier.as_ref().ok().and_then(Verifier::create_scheduler_plugin));
        Self {
            intervals,
            random: fastrand::Rng::with_seed(seed),
            elected_at: now,
            clock: now,
            verifier: verifier.map_err(StoredPolicyError),
            scheduler,
            timers: TimerQueue::default(),
            wall_clock_timers: TimerQueue::default(),
            peer_sessions: PeerSessions::default(),
            last_published: None,
            unreported_ranges: BTreeMap::new(),
            loopback: VecDeque::new(),
            dispatch_outputs: Vec::new(),
            outputs: Vec::new(),
        }
    }

    /// Advances the clock to `now` and returns the context for one event.
    pub fn borrow_context<'a>(
        &'a mut self,
        state: &'a mut ReplicatedState,
        environment: &'a dyn SiteEnvironment,
        now: ClockReading,
    ) -> LeaderContext<'a> {
        self.clock = now;
        LeaderContext {
            state,
            environment,
            now,
            elected_at: self.elected_at,
            intervals: &self.intervals,
            random: &mut self.random,
            verifier: &mut self.verifier,
            scheduler: &mut self.scheduler,
            timers: &mut self.timers,
            wall_clock_timers: &mut self.wall_clock_timers,
            peer_sessions: &mut self.peer_sessions,
            last_published: &mut self.last_published,
            unreported_ranges: &mut self.unreported_ranges,
            loopback: &mut self.loopback,
            dispatch_outputs: &mut self.dispatch_outputs,
            outputs: &mut self.outputs,
        }
    }

    pub fn take_outputs(&mut self) -> Vec<SiteOutput> {
        std::mem::take(&mut self.outputs)
    }

    pub fn get_next_wakeup(&self) -> Option<TimestampMs> {
        let ClockReading { wall, monotonic } = self.clock;
        let cycle_time = self.scheduler.needs_cycle(wall).then_some(wall);
        let wall_clock_deadlines = [
            self.wall_clock_timers.get_next_deadline(),
            self.scheduler.get_next_wake_time(),
            cycle_time,
        ];
        // The wall clock may jump forward, so the sleep before a wall-clock deadline is capped.
        let to_monotonic = |deadline: TimestampMs| {
            monotonic + deadline.duration_since(wall).min(self.intervals.keepalive)
        };
        wall_clock_deadlines
            .into_iter()
            .flatten()
            .map(to_monotonic)
            .chain(self.timers.get_next_deadline())
            .min()
    }
}

impl LeaderContext<'_> {
    pub fn log_command(&mut self, command: Command) {
        self.state.append_record(LogRecord { timestamp: self.now.wall, command });
    }

    pub fn log_site_command(&mut self, command: SiteCommand) {
        self.log_command(Command::Site(command));
    }

    pub fn log_job_command(&mut self, number: JobNumber, command: JobCommand) {
        self.log_command(Command::Job(number, command));
    }

    pub fn log_attempt_command(&mut self, task_key: TaskKey, command: AttemptCommand) {
        self.log_command(Command::Attempt(task_key, command));
    }

    pub fn log_run_command(&mut self, attempt: &AttemptId, command: RunCommand) {
        self.log_command(Command::Run(attempt.clone(), command));
    }

    pub fn build_audit_entry(&self, caller: &Caller, action: String) -> AuditEntry {
        let (operator, host) = (caller.name.clone(), caller.source.host.clone());
        let mut entry =
            AuditEntry { timestamp: self.now.wall, operator, action, host, policy: None };
        if self.check_version(&entry).is_err() {
            entry.action += &format!(" (from {})", std::mem::take(&mut entry.host));
        }
        entry
    }

    pub fn log_audit_entry(&mut self, caller: &Caller, action: String) {
        self.log_site_command(SiteCommand::Audit(self.build_audit_entry(caller, action)));
    }

    /// Logs an `action` that no local caller requested.
    pub fn log_server_audit_entry(&mut self, action: String) {
        let entry = AuditEntry::from_server_action(self.now.wall, action);
        self.log_site_command(SiteCommand::Audit(entry));
    }

    pub fn send_response(&mut self, request_id: RequestId, rpc_result: RpcResult) {
        self.outputs.push(SiteOutput::Response { request_id, rpc_result });
    }

    pub fn emit_job_log(&mut self, job: &JobId, text: Option<String>) {
        let text = text.as_deref().map(escape_controls);
        self.outputs.extend(text.map(|text| SiteOutput::Log { job: job.clone(), text }));
    }

    pub fn send_to_agent(&mut self, node: &NodeName, message: ServerToAgentMessage) {
        self.outputs.push(SiteOutput::ToAgent { node: node.clone(), message });
    }

    /// Sends `message` to `site`, which may be this site. If `site` is disconnected the message is
    /// dropped, and resent later.
    pub fn send_to_site(&mut self, site: &SiteName, message: impl Into<PeerMessage>) {
        let message = message.into();
        if self.is_local_site(site) {
            self.loopback.push_back(message);
        } else if self.peer_sessions.is_connected(site) {
            let is_dispatch = matches!(message, PeerMessage::Dispatch(_));
            let queue = if is_dispatch { &mut self.dispatch_outputs } else { &mut self.outputs };
            queue.push(SiteOutput::ToPeer { site: site.clone(), message });
        }
    }

    pub fn start_timer(&mut self, timer: Timer, delay: DurationMs) {
        self.timers.set_timer(timer, self.now.monotonic, delay);
    }

    pub fn set_timer_if_earlier(&mut self, timer: Timer, delay: DurationMs) {
        self.timers.set_if_earlier(timer, self.now.monotonic, delay);
    }

    pub fn set_wall_clock_timer(&mut self, timer: WallClockTimer, deadline: TimestampMs) {
        self.wall_clock_timers.set_timer(timer, deadline, DurationMs::ZERO);
    }

    /// Returns the exponential backoff delay that follows `previous_delay`.
    pub fn get_backoff_delay(&self, previous_delay: DurationMs) -> DurationMs {
        previous_delay.saturating_mul(2).min(self.intervals.keepalive).max(self.intervals.resend)
    }

    /// Logs `payload` unless it is already stored. The next command must be a job or run that
    /// references it.
    pub fn store_payload(&mut self, payload: &Arc<Payload>) -> Digest {
        let digest = Digest::from_value(payload);
        if self.state.payloads.get(&digest).is_none() {
            self.log_site_command(SiteCommand::Payload(digest, payload.clone()));
        }
        digest
    }

    /// Removes the oldest message that this site has sent to itself.
    pub fn pop_loopback(&mut self) -> Option<PeerMessage> {
        self.loopback.pop_front()
    }

    /// Appends the deferred dispatch messages to the outputs.
    pub fn flush_dispatch_outputs(&mut self) {
        self.outputs.append(self.dispatch_outputs);
    }
}
