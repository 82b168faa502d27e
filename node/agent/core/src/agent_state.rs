//! The agent's state: the site's epoch, the serials of all launches seen, and the active launches.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use hansa_api::{
    AgentConfig, AgentToServerMessage, Launch, LaunchStatus, RegisterPage, ServerToAgentMessage,
};
use hansa_model::{
    AttemptControl, AttemptPhase, AttemptResult, ClockReading, Epoch, ExitReason, Hardware,
    Invariant, LaunchId, Payload, RangeSet, Resources, TimestampMs, codec, vm,
};

use crate::account_cleanup::AccountCleanups;
use crate::launch::{LaunchContext, LaunchState};
use crate::{AgentInput, AgentOutput, Effects, JournalRecord};

/// A registration page ends with the first launch that makes the page exceed `REGISTER_PAGE_BYTES`.
const REGISTER_PAGE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct AgentState {
    hardware: Hardware,
    boot_id: u64,
    site_config: Option<(Epoch, AgentConfig)>,
    /// The serials of the current epoch's launches, acknowledged or not.
    seen_serials: RangeSet,
    launches: BTreeMap<LaunchId, LaunchState>,
    /// Launches to report at the end of the batch, so that each is reported once.
    pending_reports: BTreeSet<LaunchId>,
    cleanups: AccountCleanups,
    has_supervisor_state: bool,
    next_wakeup: Option<TimestampMs>,
    effects: Effects,
}

impl AgentState {
    /// Replays `journal`. `boot_id` uniquely identifies the current boot of the host.
    pub fn from_journal(
        journal: impl IntoIterator<Item = JournalRecord>,
        hardware: Hardware,
        boot_id: u64,
    ) -> Self {
        let mut state = Self {
            hardware,
            boot_id,
            site_config: None,
            seen_serials: RangeSet::default(),
            launches: BTreeMap::new(),
            pending_reports: BTreeSet::new(),
            cleanups: AccountCleanups::default(),
            has_supervisor_state: false,
            next_wakeup: None,
            // A killed agent may have written records that it never synced.
            effects: Effects { needs_sync: true, ..Effects::default() },
        };
        for record in journal {
            state.apply_record(record);
        }
        state
    }

    fn apply_record(&mut self, record: JournalRecord) {
        match record {
            JournalRecord::Configured { epoch, config } => {
                let previous = self.site_config.replace((epoch, config));
                if previous.is_some_and(|(previous_epoch, _)| previous_epoch != epoch) {
                    self.seen_serials = RangeSet::default();
                }
            }
            JournalRecord::SeenLaunches { seen_serials } => self.seen_serials = seen_serials,
            JournalRecord::Accepted { launch, payload, accepted_at, boot_id } => {
                if self.epoch() == Some(launch.id.epoch) {
                    self.seen_serials.insert(launch.id.serial);
                }
                self.launches
                    .insert(launch.id, LaunchState::new(launch, payload, accepted_at, boot_id));
            }
            JournalRecord::StartIntent { launch, boot_id } => {
                self.update_launch(launch, |launch_state| launch_state.start_intent = Some(boot_id))
            }
            JournalRecord::ControlUpdated(id, attempt_control) => self
                .update_launch(id, |launch_state| {
                    launch_state.control.attempt_control = attempt_control
                }),
            JournalRecord::PhaseChanged(id, phase) => {
                self.update_launch(id, |launch_state| launch_state.phase = phase)
            }
            JournalRecord::ExitAcknowledged(id) => {
                self.launches.remove(&id);
                if self.epoch() == Some(id.epoch) {
                    self.seen_serials.insert(id.serial);
                }
            }
        }
    }

    fn update_launch(&mut self, id: LaunchId, update: impl FnOnce(&mut LaunchState)) {
        self.launches.get_mut(&id).map(update);
    }

    fn commit_record(&mut self, record: JournalRecord) {
        self.effects.records.push(record.clone());
        self.apply_record(record);
    }

    /// Returns a compacted journal that can replace the current one after pending effects are
    /// taken.
    pub fn build_snapshot(&self) -> Vec<JournalRecord> {
        let configured_record = self
            .site_config
            .clone()
            .map(|(epoch, config)| JournalRecord::Configured { epoch, config });
        let seen_record = JournalRecord::SeenLaunches { seen_serials: self.seen_serials.clone() };
        configured_record
            .into_iter()
            .chain([seen_record])
            .chain(self.launches.values().flat_map(LaunchState::build_records))
            .collect()
    }

    pub fn epoch(&self) -> Option<Epoch> {
        self.site_config.as_ref().map(|(epoch, _)| *epoch)
    }

    pub fn config(&self) -> Option<&AgentConfig> {
        self.site_config.as_ref().map(|(_, config)| config)
    }

    /// Iterates over the launches whose exit is not yet acknowledged.
    pub fn iter_launches(&self) -> impl Iterator<Item = (&Launch, &AttemptPhase)> {
        self.launches.values().map(|launch_state| (&launch_state.launch, &launch_state.phase))
    }

    pub fn get_phase(&self, id: LaunchId) -> Option<&AttemptPhase> {
        self.launches.get(&id).map(|launch_state| &launch_state.phase)
    }

    /// Iterates over the launches that were started and are not known to have exited.
    pub fn iter_supervised_launches(&self) -> impl Iterator<Item = &Launch> {
        self.launches
            .values()
            .filter(|launch_state| launch_state.is_supervised())
            .map(|launch_state| &launch_state.launch)
    }

    /// The next timer deadline, on the monotonic clock.
    pub fn next_wakeup(&self) -> Option<TimestampMs> {
        self.next_wakeup
    }

    pub fn handle_timers(&mut self, clock: ClockReading) {
        if self.next_wakeup.take_if(|deadline| *deadline <= clock.monotonic).is_some() {
            for id in self.launches.keys().copied().collect::<Vec<_>>() {
                self.advance_launch(id, clock, |_, _| {});
            }
        }
    }

    pub fn handle_event(&mut self, event: AgentInput, clock: ClockReading) {
        match event {
            AgentInput::Server(message) => self.handle_server_message(message, clock),
            AgentInput::SupervisorState { alive, exited } => {
                self.handle_supervisor_state(alive, exited, clock)
            }
            AgentInput::StagedIn(id, result) => {
                self.advance_launch(id, clock, |launch_state, context| {
                    launch_state.handle_stage_in_result(result, context)
                })
            }
            AgentInput::AccountCleaned(lease, error) => {
                self.effects.outputs.push(self.cleanups.handle_result(lease, error))
            }
            AgentInput::VmResources(vm_resources) => self.handle_vm_resources(vm_resources),
            AgentInput::Started(id) => {
                self.advance_launch(id, clock, |launch_state, _| launch_state.mark_started())
            }
            AgentInput::ControlAcked(id, control_ack) => {
                self.update_launch(id, |launch_state| {
                    launch_state.control_ack.merge_ack(&control_ack)
                });
                self.pending_reports.insert(id);
            }
            AgentInput::Exited(id, result) => {
                self.advance_launch(id, clock, |launch_state, context| {
                    launch_state.handle_exit(result, context)
                })
            }
            AgentInput::Finished(id, result) => {
                self.advance_launch(id, clock, |launch_state, context| {
                    launch_state.handle_finished(result, context)
                })
            }
        }
    }

    pub fn take_effects(&mut self) -> Effects {
        let mut effects = mem::take(&mut self.effects);
        let has_start_output =
            effects.outputs.iter().any(|output| matches!(output, AgentOutput::Start(_)));
        assert!(
            effects.needs_sync || !has_start_output || !Invariant::StartIntent.is_enforced(),
            "a job would start before its start intent is synced"
        );
        let reports = mem::take(&mut self.pending_reports).into_iter().filter_map(|launch| {
            let status = self.launches.get(&launch)?.build_status();
            Some(AgentOutput::Send(AgentToServerMessage::LaunchStatus { launch, status }))
        });
        effects.outputs.extend(reports);
        effects
    }

    /// Applies `update` to launch `id`, runs its due actions, and queues a report if its phase
    /// changed.
    fn advance_launch(
        &mut self,
        id: LaunchId,
        clock: ClockReading,
        update: impl FnOnce(&mut LaunchState, &mut LaunchContext),
    ) {
        let (Some(launch_state), Some((_, config))) =
            (self.launches.get_mut(&id), &self.site_config)
        else {
            return;
        };
        let (execution, effects) = (&config.execution, &mut self.effects);
        let mut context = LaunchContext { clock, boot_id: self.boot_id, execution, effects };
        let previous_sequence = launch_state.phase.get_sequence_number();
        update(launch_state, &mut context);
        self.next_wakeup =
            self.next_wakeup.into_iter().chain(launch_state.run_due_actions(&mut context)).min();
        if launch_state.phase.get_sequence_number() != previous_sequence {
            self.pending_reports.insert(id);
        }
    }

    fn handle_server_message(&mut self, message: ServerToAgentMessage, clock: ClockReading) {
        match message {
            ServerToAgentMessage::Configure { epoch, config, page } => {
                self.handle_configure(epoch, config, page)
            }
            ServerToAgentMessage::CheckAccount(name) => {
                self.effects.outputs.push(AgentOutput::CheckAccount(name))
            }
            ServerToAgentMessage::CleanAccount(lease) => {
                let has_launch = self.iter_launches().any(|(launch, phase)| {
                    launch.assignment.account == lease.account && !phase.is_ended()
                });
                self.effects.outputs.extend(self.cleanups.handle_request(lease, has_launch));
            }
            // A repeated cleanup would kill the job. The server resends the launch.
            ServerToAgentMessage::Launch { launch, .. }
                if self.cleanups.is_running(&launch.assignment.account) => {}
            ServerToAgentMessage::Launch { launch, control: attempt_control, .. }
                if self.launches.contains_key(&launch.id) =>
            {
                self.handle_control(launch.id, &attempt_control, clock);
            }
            ServerToAgentMessage::Launch { launch, payload, control: attempt_control } => {
                self.handle_launch(launch, payload, &attempt_control, clock);
            }
            ServerToAgentMessage::UpdateControl { launch, control: attempt_control } => {
                self.handle_control(launch, &attempt_control, clock)
            }
            ServerToAgentMessage::Lease { launch, token } => {
                self.advance_launch(launch, clock, |launch_state, context| {
                    launch_state.handle_lease_grant(token, context)
                });
            }
            ServerToAgentMessage::AcknowledgeExit(id) => {
                if self.launches.get(&id).is_some_and(|launch_state| launch_state.phase.is_ended())
                {
                    self.commit_record(JournalRecord::ExitAcknowledged(id));
                    self.effects.outputs.push(AgentOutput::DiscardExit(id));
                }
            }
        }
    }

    fn handle_vm_resources(&mut self, vm_resources: Resources) {
        let mut resources = self.hardware.resources.clone();
        resources.retain(|name, _| !vm::VM_RESOURCES.contains(&name.as_str()));
        resources.extend(vm_resources);
        if mem::replace(&mut self.hardware.resources, resources) != self.hardware.resources {
            self.effects
                .outputs
                .push(AgentOutput::Send(AgentToServerMessage::Hardware(self.hardware.clone())));
        }
    }

    fn handle_configure(&mut self, epoch: Epoch, config: AgentConfig, page: Option<RegisterPage>) {
        // Epochs only increase, so a lower `epoch` is stale even if this node has never seen that
        // epoch.
        if self.epoch() > Some(epoch) && Invariant::Epochs.is_enforced() {
            return;
        }
        if self.epoch() != Some(epoch) || self.config() != Some(&config) {
            self.commit_record(JournalRecord::Configured { epoch, config });
            self.effects.needs_sync = true;
        }
        let after = page.and_then(|page| page.after);
        let mut remaining_launches =
            self.launches.range((after.map_or(Unbounded, Excluded), Unbounded)).peekable();
        let (mut launches, mut byte_count) = (Vec::new(), 0);
        while let Some((_, launch)) =
            remaining_launches.next_if(|_| page.is_none() || byte_count < REGISTER_PAGE_BYTES)
        {
            launches.push((launch.launch.clone(), launch.build_status()));
            byte_count += codec::encode(&launches.last()).len();
        }
        let (hardware, has_more) = (self.hardware.clone(), remaining_launches.peek().is_some());
        let registration = AgentToServerMessage::Register {
            epoch,
            hardware,
            launches,
            page: RegisterPage { after },
            has_more,
        };
        self.effects.outputs.push(AgentOutput::Send(registration));
    }

    fn handle_launch(
        &mut self,
        launch: Launch,
        payload: Option<Arc<Payload>>,
        attempt_control: &AttemptControl,
        clock: ClockReading,
    ) {
        let id = launch.id;
        if self.epoch() != Some(id.epoch) && Invariant::Epochs.is_enforced() {
            return self.report_unknown_launch(id);
        }
        if !self.seen_serials.insert(id.serial) && Invariant::StartIntent.is_enforced() {
            return self.report_unknown_launch(id);
        }
        let launch_state = LaunchState::new(launch, payload, clock.wall, self.boot_id);
        self.effects.records.push(launch_state.build_accepted_record());
        self.launches.insert(id, launch_state);
        self.advance_launch(id, clock, |launch_state, context| {
            launch_state.apply_control(attempt_control, context)
        });
        // A launch that starts immediately is acknowledged by its `Running` report instead.
        if self.launches.get(&id).is_some_and(|launch_state| launch_state.start_intent.is_none()) {
            self.effects.needs_sync = true;
            self.pending_reports.insert(id);
        }
    }

    fn handle_control(
        &mut self,
        id: LaunchId,
        attempt_control: &AttemptControl,
        clock: ClockReading,
    ) {
        if !self.launches.contains_key(&id) {
            return self.report_unknown_launch(id);
        }
        self.advance_launch(id, clock, |launch_state, context| {
            launch_state.apply_control(attempt_control, context)
        });
        self.pending_reports.insert(id);
    }

    /// Reports an unknown launch as lost, after recording its serial so that it can never start
    /// here.
    fn report_unknown_launch(&mut self, launch: LaunchId) {
        if self.epoch() == Some(launch.epoch) {
            self.commit_record(JournalRecord::ExitAcknowledged(launch));
            self.effects.needs_sync = true;
        } else if self.epoch() < Some(launch.epoch) {
            return;
        }
        let lost = ExitReason::Lost("the node has no record of the launch".into());
        let (attempt_control, control_ack) = Default::default();
        let status = LaunchStatus {
            phase: AttemptPhase::Ended(lost.into()),
            control: attempt_control,
            control_ack,
        };
        self.effects
            .outputs
            .push(AgentOutput::Send(AgentToServerMessage::LaunchStatus { launch, status }));
    }

    fn handle_supervisor_state(
        &mut self,
        alive: Vec<(LaunchId, bool)>,
        exited: Vec<(LaunchId, AttemptResult)>,
        clock: ClockReading,
    ) {
        let alive = BTreeMap::from_iter(alive);
        let mut exited = BTreeMap::from_iter(exited);
        let is_restart = !mem::replace(&mut self.has_supervisor_state, true);
        for id in self.launches.keys().copied().collect::<Vec<_>>() {
            let exit = exited.remove(&id);
            self.advance_launch(id, clock, |launch_state, context| {
                match (&launch_state.phase, alive.get(&id), exit) {
                    (AttemptPhase::Exiting(result), ..) if is_restart => {
                        context.effects.outputs.push(launch_state.build_finish_output(result));
                    }
                    _ if !launch_state.is_supervised() => {}
                    (_, _, Some(result)) => launch_state.handle_exit(result, context),
                    (_, Some(&has_started), None) => {
                        if has_started {
                            launch_state.mark_started();
                        }
                        launch_state.send_control_to_supervisor(context);
                    }
                    (_, None, None) => {
                        let is_same_boot = launch_state.start_intent == Some(context.boot_id);
                        let cause = if is_same_boot {
                            "the supervisor has no record of the launch"
                        } else {
                            "the node rebooted"
                        };
                        launch_state.handle_exit(ExitReason::Lost(cause.into()).into(), context);
                    }
                }
            });
        }
        self.effects.outputs.extend(exited.into_keys().map(AgentOutput::DiscardExit));
    }
}
