//! Dispatches each event, message and timer to its handler.

use hansa_api::{AgentToServerMessage, Response};
use hansa_model::{DurationMs, SiteName};
use hansa_protocol::{DependencyMessage, DispatchMessage, PeerMessage};

use super::Dispatcher;
use crate::access::{SubmitRight, get_submit_right};
use crate::audit::{audit_if_changed, audit_initial_policy, describe_join};
use crate::ca::{handle_ca_event, handle_ca_request};
use crate::context::{Timer, WallClockTimer};
use crate::executor::{forward_lease, handle_late_result_ack};
use crate::operator::handle_operator_request;
use crate::origin::{
    GridView, handle_late_result, handle_stage_out_completed, renew_lease, resend_grant,
    resume_tasks,
};
use crate::peer_requests::{build_rejection, handle_peer_request};
use crate::peers::{
    build_local_site_record, handle_feed_message, handle_gossip, handle_peer_down, handle_peer_up,
    migrate_agreed_queues, publish_advert_changes, publish_lending_limits, publish_usage,
    record_peer_epoch, redeem_join_token, remove_unendorsed_peers,
};
use crate::record::SiteCommand;
use crate::reservations::end_reservation;
use crate::scheduling::run_scheduling_cycle;
use crate::state::StateChange;
use crate::{SiteEvent, SiteOutput};

/// The maximum number of scheduling cycles per batch. A start that the origin rejects frees its
/// allocation for another cycle.
const MAX_CYCLES_PER_BATCH: usize = 4;
/// The maximum number of timers handled per batch. A new leader starts one timer per running job,
/// and they all expire at the same time.
const MAX_TIMERS_PER_BATCH: usize = 1000;

impl Dispatcher<'_, '_> {
    pub fn become_leader(&mut self) {
        self.context.log_site_command(SiteCommand::NewLeader);
        migrate_agreed_queues(self.context);
        self.executor.rebuild_executor_state(self.context);
        self.origin
            .rebuild_origin_state(self.context, GridView::new(self.executor, self.federation));
        self.context.start_timer(Timer::Publish, DurationMs::ZERO);
    }

    pub fn handle_event(&mut self, event: SiteEvent) {
        let Self { context, origin, executor, federation, .. } = self;
        match event {
            SiteEvent::User { request_id, caller, user_request } => {
                if let Some(rpc_result) =
                    self.handle_user_request(request_id, caller, user_request).transpose()
                {
                    self.context.send_response(request_id, rpc_result);
                }
            }
            SiteEvent::Operator { request_id, caller, operator_request } => {
                let rpc_result = context.check_version(&operator_request).and_then(|()| {
                    handle_operator_request(
                        context,
                        origin,
                        executor,
                        federation,
                        caller,
                        operator_request,
                    )
                });
                context.send_response(request_id, rpc_result);
            }
            SiteEvent::Cancelled(request_id) => origin.drop_waiter(request_id),
            SiteEvent::RedeemToken { request_id, secret, member, remote_address } => {
                let action = describe_join(&member, remote_address);
                let rpc_result = audit_if_changed(context, action, |context| {
                    redeem_join_token(context, origin, executor, federation, secret, member)
                });
                context.send_response(request_id, rpc_result.map(|()| Response::Done));
            }
            SiteEvent::CaRequest { request_id, request } => {
                let rpc_result = handle_ca_request(context, origin, executor, federation, request);
                context.send_response(request_id, rpc_result);
            }
            SiteEvent::Ca(event) => handle_ca_event(context, origin, executor, federation, event),
            SiteEvent::Audit(action) => context.log_server_audit_entry(action),
            SiteEvent::Route { request_id, request } => {
                let route = self.as_query_view().route_stream(request);
                self.context.outputs.push(SiteOutput::Route { request_id, route });
            }
            SiteEvent::FileAccessProven(caller) => {
                if let SubmitRight::NeedsProof(challenge) =
                    get_submit_right(context, federation, &caller)
                {
                    challenge.record_proof(context);
                }
            }
            SiteEvent::ReplicaVersion(version) if version > context.state.version => {
                context.log_site_command(SiteCommand::RaiseVersion(version));
                migrate_agreed_queues(context);
                audit_initial_policy(context);
            }
            SiteEvent::ReplicaVersion(_) => {}
            SiteEvent::AgentUp(node, version) => executor.handle_agent_up(context, &node, version),
            SiteEvent::AgentDown(node) => executor.handle_agent_down(context, &node),
            SiteEvent::Agent { node, message } => {
                if let AgentToServerMessage::Account { account, error, is_disabled } = &message {
                    let disabled_cause = error.as_deref().filter(|_| *is_disabled);
                    origin.record_owner_check(context, &node, account, disabled_cause);
                }
                executor.handle_agent_message(context, &node, message)
            }
            SiteEvent::PeerEpoch { site, epoch } => record_peer_epoch(context, site, epoch),
            SiteEvent::PeerUp(site, version) if context.state.peers.contains_key(&site) => {
                handle_peer_up(context, origin, executor, federation, &site, version)
            }
            SiteEvent::PeerDown { site, cause } => {
                handle_peer_down(context, origin, executor, federation, &site, cause)
            }
            SiteEvent::Peer { site, message } if context.state.peers.contains_key(&site) => {
                context.peer_sessions.get_session_mut(&site).last_contact = Some(context.now.wall);
                self.handle_peer_message(&site, message);
            }
            SiteEvent::PeerUp(..) | SiteEvent::Peer { .. } => {}
            SiteEvent::RoundTrip { site, duration } => {
                context.peer_sessions.set_round_trip(&site, duration)
            }
            SiteEvent::Addresses(addresses) => federation.set_addresses(context, addresses),
            SiteEvent::Fenced { node, succeeded } => {
                executor.handle_fence_result(context, &node, succeeded)
            }
            SiteEvent::Licences { resource, free_count } => {
                context.scheduler.set_free_licences(&resource, free_count)
            }
        }
    }

    fn handle_peer_message(&mut self, site: &SiteName, message: PeerMessage) {
        let Self { context, origin, executor, federation, peer_requests, .. } = self;
        match message {
            PeerMessage::Gossip(gossip) => {
                handle_gossip(context, origin, executor, federation, site, gossip)
            }
            PeerMessage::Feed(feed) => {
                handle_feed_message(context, origin, executor, federation, site, feed)
            }
            PeerMessage::Dispatch(dispatch_message) => {
                self.handle_dispatch_message(site, dispatch_message)
            }
            PeerMessage::Request { id, request: peer_request } => {
                let response = match context.check_request_rate(site) {
                    Ok(()) => handle_peer_request(
                        context,
                        origin,
                        executor,
                        federation,
                        site,
                        peer_request,
                    ),
                    Err(cause) => build_rejection(&peer_request, cause.into()),
                };
                context.send_to_site(site, PeerMessage::Response { id, response });
            }
            // The peer repeats a request that exceeds its rate.
            PeerMessage::Dependency(DependencyMessage::Watch(_))
                if context.check_request_rate(site).is_err() => {}
            PeerMessage::Dependency(DependencyMessage::Watch(dependencies)) => {
                let grid = GridView::new(executor, federation);
                origin.handle_watch_request(context, grid, site, dependencies)
            }
            PeerMessage::Dependency(DependencyMessage::Report(states)) => {
                origin.handle_dependency_report(context, site, states)
            }
            PeerMessage::Response { id, response } => {
                peer_requests.handle_peer_response(context, site, id, response)
            }
        }
    }

    fn handle_dispatch_message(&mut self, site: &SiteName, message: DispatchMessage) {
        let Self { context, origin, executor, federation, .. } = self;
        let grid = GridView::new(executor, federation);
        match message {
            // Messages from an executor, accepted only for attempts granted to it.
            DispatchMessage::Claim { claim, classes } => {
                origin.handle_claim(context, grid, site, claim, &classes)
            }
            DispatchMessage::Status(status) => {
                origin.handle_attempt_status(context, grid, site, *status)
            }
            DispatchMessage::LateResult(attempt, result) => {
                handle_late_result(context, site, attempt, result)
            }
            DispatchMessage::StageOutCompleted(attempt) => {
                handle_stage_out_completed(context, site, &attempt)
            }
            DispatchMessage::Renew { attempt, node, launch, token } => {
                if renew_lease(context, site, &attempt) {
                    context.send_to_site(
                        site,
                        DispatchMessage::Lease { attempt, node, launch, token },
                    );
                }
            }
            DispatchMessage::Recovered { epoch, statuses, remaining_range } => {
                origin.handle_recovery_report(context, grid, site, epoch, statuses, remaining_range)
            }

            // Messages from an origin, accepted only for its own jobs.
            DispatchMessage::Grant { attempt, .. }
            | DispatchMessage::UpdateControl { attempt, .. }
            | DispatchMessage::Acknowledge(attempt, _)
            | DispatchMessage::LateResultAck(attempt)
            | DispatchMessage::Lease { attempt, .. }
                if attempt.job.site != *site => {}
            DispatchMessage::RejectClaim(claim) => {
                executor.handle_claim_rejection(context, site, claim)
            }
            DispatchMessage::Grant { claim, attempt, control, job } => {
                executor.handle_grant(context, claim, attempt, &control, job);
            }
            DispatchMessage::UpdateControl { attempt, control } => {
                executor.handle_control_update(context, attempt, &control)
            }
            DispatchMessage::LateResultAck(attempt) => handle_late_result_ack(context, &attempt),
            DispatchMessage::Acknowledge(attempt, classification) => {
                executor.handle_status_ack(context, &attempt, classification)
            }
            DispatchMessage::Lease { attempt, node, launch, token } => {
                forward_lease(context, &attempt, &node, launch, token);
            }
            DispatchMessage::Recover(epoch, range) => {
                executor.handle_recovery_request(context, site, epoch, range)
            }
        }
    }

    /// Processes state changes and loopback messages until both queues are empty.
    pub(super) fn process_pending_events(&mut self) {
        self.origin
            .process_state_changes(self.context, GridView::new(self.executor, self.federation));
        while let Some(message) = self.context.pop_loopback() {
            self.handle_peer_message(&self.context.state.name.clone(), message);
            self.origin
                .process_state_changes(self.context, GridView::new(self.executor, self.federation));
        }
    }

    pub fn flush_batch(&mut self) {
        for _ in 0..MAX_TIMERS_PER_BATCH {
            let Some((timer, delay)) = self.context.timers.pop_expired(self.context.now.monotonic)
            else {
                break;
            };
            self.handle_timer(timer, delay);
            self.process_pending_events();
        }
        while let Some((wall_clock_timer, _)) =
            self.context.wall_clock_timers.pop_expired(self.context.now.wall)
        {
            self.handle_wall_clock_timer(wall_clock_timer);
            self.process_pending_events();
        }
        if self.executor.take_availability_change() {
            let grid = GridView::new(self.executor, self.federation);
            self.origin.reevaluate_file_agents(self.context, grid);
            self.origin.retry_owner_checks(self.context, grid);
        }
        for _ in 0..MAX_CYCLES_PER_BATCH {
            if self.context.scheduler.needs_cycle(self.context.now.wall) {
                run_scheduling_cycle(self.context, self.origin, self.executor, self.federation);
                self.process_pending_events();
            }
        }
        self.origin.check_new_owners(self.context, GridView::new(self.executor, self.federation));
        publish_advert_changes(self.context, self.origin, self.federation);
        self.context.flush_dispatch_outputs();
    }

    fn handle_wall_clock_timer(&mut self, timer: WallClockTimer) {
        let Self { context, origin, executor, federation, .. } = self;
        let grid = GridView::new(executor, federation);
        match timer {
            WallClockTimer::JobStart(number) => {
                origin.handle_state_change(context, grid, StateChange::Job(number))
            }
            WallClockTimer::TaskRetry(number) => resume_tasks(context, number),
            WallClockTimer::ReservationEnd(number) => {
                end_reservation(context, origin, executor, federation, number, "has ended")
            }
        }
    }

    fn handle_timer(&mut self, timer: Timer, delay: DurationMs) {
        let Self { context, origin, executor, federation, peer_requests, .. } = self;
        let grid = GridView::new(executor, federation);
        let next_delay = context.get_backoff_delay(delay);
        match timer {
            Timer::Grant(task_key) => resend_grant(context, task_key, next_delay),
            Timer::Lease(task_key) => origin.expire_lease(context, grid, task_key),
            Timer::Recover => context.request_recovery_reports(next_delay),
            Timer::PollDependencies(site) => {
                origin.poll_remote_dependencies(context, &site, next_delay)
            }
            Timer::OwnerCheck(owner) => origin.handle_owner_check_timer(context, grid, &owner),
            Timer::Claim(claim) => executor.resend_claim(context, claim),
            Timer::ClaimBackoff(site) => executor.end_claim_backoff(context, &site),
            Timer::Run(attempt) => executor.resend_run(context, &attempt, next_delay),
            Timer::Agent(node) => executor.resend_to_agent(context, &node, next_delay),
            Timer::NodeCooldown(node) => executor.set_node_cooldown(context, &node, false),
            Timer::LaunchFailureExpiry(node) => executor.reevaluate_nodes(context, [node]),
            Timer::Fence(node) => executor.fence_node(context, &node),
            Timer::AccountLeases => executor.update_account_leases(context),
            Timer::Publish => {
                publish_lending_limits(context, executor, federation);
                let record = build_local_site_record(context, origin, executor, federation);
                federation.publish_site_record(context, record);
            }
            Timer::SampleLoad => self.sample_load(),
            Timer::Gossip => {
                if federation.exchange_digests(context) {
                    remove_unendorsed_peers(context, origin, executor, federation);
                }
            }
            Timer::Usage => publish_usage(context, executor, federation),
            Timer::ResendEstimates(site) => executor.send_start_estimates(context, &site),
            Timer::ExpireEstimates(site) => {
                origin.handle_start_estimates(context, &site, Vec::new())
            }
            Timer::PeerRequestTimeout(id) => peer_requests.complete_peer_request(context, id),
        }
    }
}
