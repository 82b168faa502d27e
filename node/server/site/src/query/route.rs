//! Authorizes streams to a job or its files, and selects the next hop.

use hansa_api::{AgentStream, StageOutConstraints, StagingDirection, StreamKind};
use hansa_model::vm::VmMode;
use hansa_model::{
    AttemptId, Caller, Intermediary, JobId, JobSpec, JobStatus, NodeName, Placement, RequestError,
    SiteName, UserName, Version, codec,
};

use super::QueryView;
use crate::access::{
    SubmitRight, authorize_caller, check_stream_scope, find_calling_attempt, get_submit_right,
};
use crate::error::RejectionCause;
use crate::origin::{build_owner_identity, decide_stage_out_constraints};
use crate::{PeerStream, Route, RouteRequest};

impl QueryView<'_> {
    pub fn route_stream(&self, request: RouteRequest) -> Result<Route, RequestError> {
        match request {
            RouteRequest::User { caller, job, node, stream_kind } => {
                let caller = authorize_caller(self.context, self.federation, caller)?;
                self.context.get_role(&caller)?;
                let id = self.context.resolve_job_id(&job);
                check_stream_scope(self.context, self.federation, &caller, &id, stream_kind)?;
                self.route_to_job(&caller, &id, node, stream_kind)
            }
            RouteRequest::FileProof(caller) => self.route_to_file_proof(&caller),
            RouteRequest::RemoteJobCommand(attempt) => self.route_command_to_origin(attempt),
            RouteRequest::Agent { node, attempt, .. }
                if !self.context.has_attempt_node(&attempt, &node) =>
            {
                Err(RequestError::Unauthorized(format!("node {node} did not run {}", attempt.job)))
            }
            RouteRequest::Agent { attempt, direction, .. }
                if self.context.is_local_site(&attempt.job.site) =>
            {
                self.route_staging_stream(&self.context.state.name, &attempt, direction)
            }
            RouteRequest::Agent { attempt, direction, .. } => self.route_to_peer(
                &attempt.job.site.clone(),
                PeerStream::OriginStaging { attempt, direction },
            ),
            RouteRequest::Peer { site, stream } => match stream {
                _ if !self.context.state.peers.contains_key(&site) => {
                    Err(RequestError::UnknownSite(site))
                }
                PeerStream::OriginStaging { attempt, direction } => {
                    self.route_staging_stream(&site, &attempt, direction)
                }
                PeerStream::Job { node, attempt, stream_kind: kind }
                    if attempt.job.site == site =>
                {
                    self.route_to_agent(node, AgentStream::Job { attempt, kind })
                }
                PeerStream::Job { attempt, .. } => Err(RequestError::UnknownJob(attempt.job)),
                PeerStream::Command(attempt) => self.accept_command_from(site, attempt),
            },
        }
    }

    fn route_command_to_origin(&self, attempt: AttemptId) -> Result<Route, RequestError> {
        let (job, header) = (attempt.job.clone(), PeerStream::Command(attempt));
        let available = self.context.peer_sessions.get_version(&job.site);
        if let Some(Err(error)) = available.map(|version| codec::check_version(&header, version)) {
            let (required, available) = (error.required, error.available);
            return Err(RejectionCause::CommandRelayTooOld { job, required, available }.into());
        }
        self.route_to_peer(&job.site, header)
    }

    /// Routes to the file that the job of `caller` was challenged to create.
    fn route_to_file_proof(&self, caller: &Caller) -> Result<Route, RequestError> {
        let right = get_submit_right(self.context, self.federation, caller);
        let (SubmitRight::NeedsProof(challenge), Some(attempt)) =
            (right, find_calling_attempt(self.context, caller))
        else {
            return Err(RejectionCause::NoProofRequired.into());
        };
        let account = attempt.class.owner.name.clone();
        let node = self.require_file_agent(&attempt.spec, &account)?;
        Ok(Route::Agent(node, AgentStream::Output { path: challenge.path, account }))
    }

    /// Identifies a command that `executor` relays as the owner of `attempt_id`.
    fn accept_command_from(
        &self,
        executor: SiteName,
        attempt_id: AttemptId,
    ) -> Result<Route, RequestError> {
        let attempt = self.context.state.find_current_attempt(&attempt_id, &executor);
        let attempt = attempt.ok_or(RejectionCause::AttemptSuperseded)?;
        let mut caller = build_owner_identity(&attempt.class.owner.name, &attempt.spec);
        caller.source.host = format!("job {} at site {executor}", attempt_id.job).into();
        caller.source.intermediary =
            Some(Intermediary::Executor { site: executor, attempt: attempt_id });
        Ok(Route::Command(caller))
    }

    fn route_to_job(
        &self,
        caller: &Caller,
        id: &JobId,
        node: Option<NodeName>,
        kind: StreamKind,
    ) -> Result<Route, RequestError> {
        let to_owner_error = || RequestError::Unauthorized(format!("{id} belongs to another user"));
        if !self.context.is_local_site(&id.site) {
            // Only a remote job's own processes may connect, to start its other ranks from the
            // executor.
            let (attempt, run) = self
                .context
                .state
                .find_latest_run(id)
                .ok_or_else(|| RequestError::UnknownJob(id.clone()))?;
            if run.assignment.account != caller.name || kind != StreamKind::Spawn {
                return Err(to_owner_error());
            }
            let node = select_job_node(id, &run.assignment.placement, node)?;
            return self.route_to_agent(node, AgentStream::Job { attempt: attempt.clone(), kind });
        }
        let status = self.context.get_logged_status(id)?;
        let is_allowed = match kind {
            StreamKind::Logs { .. } | StreamKind::Redeliver => {
                self.context.can_read_job(caller, &status)
            }
            StreamKind::Attach | StreamKind::Spawn => status.owner.name == caller.name,
            StreamKind::Console => self.check_console_access(caller, &status).map(|()| true)?,
        };
        if !is_allowed {
            return Err(to_owner_error());
        }
        let result = status.execution.as_ref().and_then(|execution| execution.result.as_ref());
        let is_staged_out = result.is_some_and(|result| result.stage_out_error.is_none());
        let execution = match (kind, status.state.is_terminal()) {
            (StreamKind::Logs { stream, .. }, true) if is_staged_out => {
                let path = status
                    .spec
                    .get_output_path(&status.id, status.spec.resolve_joined_stream(stream));
                let node = self.require_file_agent(&status.spec, &status.owner.name)?;
                return Ok(Route::Agent(
                    node,
                    AgentStream::Output { path, account: status.owner.name },
                ));
            }
            (StreamKind::Attach | StreamKind::Spawn | StreamKind::Console, true) => {
                return Err(RequestError::Finished(status.id));
            }
            (StreamKind::Redeliver, false) => None,
            _ => status.execution,
        };
        let execution = execution.ok_or(RequestError::WrongState(status.id))?;
        let (node, attempt) = (select_job_node(id, &execution.placement, node)?, execution.attempt);
        if self.context.is_local_site(&execution.site) {
            self.route_to_agent(node, AgentStream::Job { attempt, kind })
        } else {
            self.route_to_peer(
                &execution.site,
                PeerStream::Job { node, attempt, stream_kind: kind },
            )
        }
    }

    /// Routes a staging stream. Only a job's current attempt may access its files, and after the
    /// job has finished only for an incomplete stage-out.
    fn route_staging_stream(
        &self,
        executor: &SiteName,
        attempt: &AttemptId,
        direction: StagingDirection,
    ) -> Result<Route, RequestError> {
        if self.context.is_adoption_possible(executor, attempt) {
            return Err(RequestError::from_unreachable(format!(
                "{}, which is being restored,",
                self.context.state.name
            )));
        }
        let status = self.context.get_logged_status(&attempt.job)?;
        let is_current = status
            .execution
            .as_ref()
            .is_some_and(|execution| execution.attempt == *attempt && execution.site == *executor);
        let result = status.execution.as_ref().and_then(|execution| execution.result.as_ref());
        let is_stage_out_pending = result.is_some_and(|result| {
            result.stage_out_error.is_some() || !result.exit_reason.is_known_exit()
        });
        if !is_current
            || (status.state.is_terminal()
                && !(is_stage_out_pending && direction == StagingDirection::StageOut))
        {
            return Err(RejectionCause::AttemptSuperseded.into());
        }
        let constraints = match direction {
            StagingDirection::StageIn => StageOutConstraints::default(),
            StagingDirection::StageOut => decide_stage_out_constraints(self.context, &status)?,
        };
        let node = self.select_stage_out_agent(&status, constraints)?;
        let (job, spec, account) = (status.id, status.spec, status.owner.name);
        let needs_file_transfer = !self.context.is_local_site(executor) && spec.files.is_portable();
        Ok(Route::Agent(
            node,
            AgentStream::OriginStaging {
                job,
                spec,
                account,
                direction,
                needs_file_transfer,
                constraints,
            },
        ))
    }

    /// Selects the agent for a stage-out. An older agent ignores `constraints`, so it is not used
    /// when they are known to be required.
    fn select_stage_out_agent(
        &self,
        status: &JobStatus,
        constraints: StageOutConstraints,
    ) -> Result<NodeName, RequestError> {
        let (spec, account) = (&status.spec, &status.owner.name);
        let node = self.require_file_agent(spec, account)?;
        if constraints == StageOutConstraints::default() {
            return Ok(node);
        }
        let version = codec::get_required_version(spec).max(Version::STAGE_OUT_CONSTRAINTS);
        let needs_constraints = status.state.is_terminal()
            || constraints.skips_results && !spec.files.stage_out.is_empty();
        match self.executor.find_file_agent(self.context, &spec.files.submit_host, account, version)
        {
            Some(node) => Ok(node.clone()),
            None if needs_constraints => Err(RejectionCause::AgentVersionTooOld { node }.into()),
            None => Ok(node),
        }
    }

    fn require_file_agent(
        &self,
        spec: &JobSpec,
        account: &UserName,
    ) -> Result<NodeName, RequestError> {
        let version = codec::get_required_version(spec);
        let describe_agents =
            || format!("every agent of {} that could open the files", self.context.state.name);
        let file_agent =
            self.executor.find_file_agent(self.context, &spec.files.submit_host, account, version);
        file_agent.cloned().ok_or_else(|| RequestError::from_unreachable(describe_agents()))
    }

    fn route_to_agent(&self, node: NodeName, stream: AgentStream) -> Result<Route, RequestError> {
        if self.executor.is_node_registered(&node) {
            Ok(Route::Agent(node, stream))
        } else {
            Err(RequestError::from_unreachable_node(node.as_str()))
        }
    }

    fn route_to_peer(&self, site: &SiteName, stream: PeerStream) -> Result<Route, RequestError> {
        self.context.get_peer(site)?;
        if self.context.is_reachable(site) {
            Ok(Route::Peer(site.clone(), stream))
        } else {
            Err(RequestError::from_unreachable_site(site.as_str()))
        }
    }

    /// Checks that the job of `status` is a VM with a console, and that `caller` is a user of its
    /// cluster.
    fn check_console_access(
        &self,
        caller: &Caller,
        status: &JobStatus,
    ) -> Result<(), RequestError> {
        let is_vm = matches!(status.spec.request.get_vm_mode(), Some(VmMode::ClusterMember(_)));
        let queue = status.spec.queue.as_ref().filter(|_| is_vm);
        match queue.and_then(|queue| self.context.find_cluster(queue)) {
            None => Err(RejectionCause::NotClusterVm { job: status.id.clone() }.into()),
            Some((reservation, _))
                if reservation.owner != caller.name
                    && !reservation.users.contains(&caller.name) =>
            {
                Err(RequestError::Unauthorized(format!("{} may not use this cluster", caller.name)))
            }
            // Console access would expose the jobs of all other users.
            Some((_, cluster)) if cluster.has_agent => Err(RejectionCause::NoConsole.into()),
            Some(_) => Ok(()),
        }
    }
}

fn select_job_node(
    id: &JobId,
    placement: &Placement,
    requested_node: Option<NodeName>,
) -> Result<NodeName, RequestError> {
    match requested_node {
        None => placement
            .first()
            .map(|slice| slice.node.clone())
            .ok_or_else(|| RequestError::WrongState(id.clone())),
        Some(node) if placement.iter().any(|slice| slice.node == node) => Ok(node),
        Some(node) => Err(RequestError::UnknownNode(node)),
    }
}
