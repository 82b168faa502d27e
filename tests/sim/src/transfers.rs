//! Simulated stage-in and stage-out. As in production, the origin routes each transfer and sets its
//! constraints.

use std::collections::BTreeMap;

use hansa_agent_core::AgentInput;
use hansa_api::{AgentStream, Launch, StageOutConstraints, StagingDirection};
use hansa_model::{
    AttemptResult, DurationMs, ExitReason, FailureSource, LaunchId, RequestError, TimestampMs,
};
use hansa_site::{PeerStream, RequestId, Route, RouteRequest};

use crate::checks;
use crate::files::ResultWriter;
use crate::network::HostId;
use crate::simulator::Simulator;
use crate::upgrades::reencode_for_version;

/// How long an agent tries to reach the origin. A real agent retries a stage-out indefinitely.
const STAGE_IN_TIMEOUT: DurationMs = DurationMs::from_secs(4);
const STAGE_OUT_TIMEOUT: DurationMs = DurationMs::from_secs(20);

/// The transfers that one agent process has in progress.
pub(crate) type Transfers = BTreeMap<LaunchId, Transfer>;

pub(crate) struct Transfer {
    launch: Launch,
    /// `None` for a stage-in. For a stage-out, the job's result and whether its result files are
    /// included.
    stage_out: Option<(AttemptResult, bool)>,
    deadline: TimestampMs,
    /// The id of the latest route request.
    request_id: Option<RequestId>,
}

impl Simulator {
    pub fn begin_stage_in(&mut self, node: usize, launch: Launch) {
        self.begin_transfer(node, launch, None, STAGE_IN_TIMEOUT);
    }

    pub fn begin_stage_out(
        &mut self,
        node: usize,
        launch: Launch,
        attempt_result: AttemptResult,
        stages_out: bool,
    ) {
        let stages_out = stages_out && !launch.assignment.spec.files.stage_out.is_empty();
        self.begin_transfer(node, launch, Some((attempt_result, stages_out)), STAGE_OUT_TIMEOUT);
    }

    fn begin_transfer(
        &mut self,
        node: usize,
        launch: Launch,
        stage_out: Option<(AttemptResult, bool)>,
        timeout: DurationMs,
    ) {
        let (id, deadline) = (launch.id, self.now + timeout);
        self.nodes[node]
            .transfers
            .insert(id, Transfer { launch, stage_out, deadline, request_id: None });
        self.schedule_route_request(node, id, deadline);
    }

    /// `deadline` distinguishes this transfer from a later one of the same launch.
    fn schedule_route_request(&mut self, node: usize, id: LaunchId, deadline: TimestampMs) {
        self.schedule_event_after(10..=1000, move |simulator| {
            if simulator.nodes[node]
                .transfers
                .get(&id)
                .is_some_and(|transfer| transfer.deadline == deadline)
            {
                simulator.request_route(node, id);
                simulator.schedule_route_request(node, id, deadline);
            }
        });
    }

    fn request_route(&mut self, node: usize, id: LaunchId) {
        let Transfer { launch, stage_out, deadline, .. } = &self.nodes[node].transfers[&id];
        let (assignment, site) = (launch.assignment.clone(), self.nodes[node].site);
        let sends_nothing = stage_out.as_ref().is_some_and(|(result, stages_out)| {
            result.exit_reason.is_not_started() || !(assignment.needs_file_transfer || *stages_out)
        });
        if sends_nothing {
            return self.end_transfer(
                node,
                id,
                Ok(StageOutConstraints { skips_results: true, protected_period: None }),
            );
        } else if *deadline <= self.now {
            return self.end_transfer(node, id, Err(RequestError::from_unreachable("the origin")));
        }
        let direction = if stage_out.is_some() {
            StagingDirection::StageOut
        } else {
            StagingDirection::StageIn
        };
        let (attempt, origin) =
            (assignment.attempt.clone(), self.oracle.get_job_by_name(&assignment.spec.name).site);
        let request = if origin == site {
            RouteRequest::Agent { node: self.nodes[node].name.clone(), attempt, direction }
        } else {
            RouteRequest::Peer {
                site: self.sites[site].name.clone(),
                stream: PeerStream::OriginStaging { attempt, direction },
            }
        };
        let is_reachable =
            |server: &usize| self.are_connected(HostId::Node(node), HostId::Server(*server));
        let server = self.iter_leaders(origin).find(is_reachable);
        if let Some(server) = server.filter(|_| self.pick_leader(site).is_some()) {
            let request_id = RequestId(self.oracle.next_sequence_number());
            self.nodes[node]
                .transfers
                .entry(id)
                .and_modify(|transfer| transfer.request_id = Some(request_id));
            self.send_to_server(server, hansa_site::SiteEvent::Route { request_id, request });
        }
    }

    pub fn handle_route(&mut self, request_id: RequestId, route: Result<Route, RequestError>) {
        let transfer = self.nodes.iter().enumerate().find_map(|(index, node)| {
            let (id, _) = node
                .transfers
                .iter()
                .find(|(_, transfer)| transfer.request_id == Some(request_id))?;
            Some((index, *id))
        });
        let Some((node, id)) = transfer else { return };
        match route {
            Ok(Route::Agent(file_agent, stream)) => {
                let file_agent = &self.nodes[self.find_node_index(&file_agent)];
                if file_agent.agent.is_some()
                    && let AgentStream::OriginStaging { constraints, .. } =
                        reencode_for_version(stream, file_agent.agent_version)
                {
                    self.end_transfer(node, id, Ok(constraints));
                }
            }
            Ok(route) => {
                unreachable!("an origin must route a transfer to its own agent, got {route:?}")
            }
            Err(RequestError::Unreachable(_) | RequestError::NoLeader) => {}
            Err(error) => self.end_transfer(node, id, Err(error)),
        }
    }

    pub fn end_transfer(
        &mut self,
        node: usize,
        id: LaunchId,
        route: Result<StageOutConstraints, RequestError>,
    ) {
        let Some(Transfer { launch, stage_out, .. }) = self.nodes[node].transfers.remove(&id)
        else {
            return;
        };
        let Some((mut attempt_result, stages_out)) = stage_out else {
            let failure =
                |cause| ExitReason::LaunchFailed { cause, failure_source: FailureSource::StageIn };
            let result = match route {
                Ok(_) if self.is_fault_phase && self.sample_probability(100) => {
                    Err(failure("the transfer was interrupted".into()))
                }
                Ok(_) => {
                    self.oracle.files.stage_in(self.nodes[node].site, &launch.assignment);
                    Ok(())
                }
                Err(error) => Err(failure(error.to_string())),
            };
            return self.send_to_agent(node, AgentInput::StagedIn(id, result));
        };
        let delivered = route.map_err(|error| error.to_string());
        attempt_result.stage_out_error = delivered
            .and_then(|constraints| self.apply_stage_out(&launch, stages_out, constraints))
            .err();
        self.send_to_agent(node, AgentInput::Finished(id, attempt_result));
    }

    fn apply_stage_out(
        &mut self,
        launch: &Launch,
        stages_out: bool,
        constraints: StageOutConstraints,
    ) -> Result<(), String> {
        let attempt = &launch.assignment.attempt;
        if stages_out && constraints.skips_results {
            self.increment_counter("results declined");
        } else if stages_out && self.oracle.files.is_protected(attempt, constraints, self.now) {
            self.increment_counter("changed files protected");
            return Err("the result has changed since the job started".into());
        } else if stages_out {
            trace!(self, "{attempt:?} STAGES OUT");
            self.increment_counter("results staged out");
            self.record_check_result(checks::check_stage_out(&self.oracle, &launch.assignment));
            self.oracle.files.write_result(
                &attempt.job,
                ResultWriter::Attempt(attempt.clone()),
                self.now,
            );
        }
        self.oracle.delivered_attempts.insert(attempt.clone());
        Ok(())
    }
}
