//! Handles operator requests on nodes, peers and the policy. Each change is written to the audit
//! log.

use hansa_api::{NodeAction, OperatorRequest, Response, RpcResult};
use hansa_model::{Caller, JobId, MaintenanceWindow, NodeName, RequestError, Role, TimestampMs};

use crate::access::authorize_role;
use crate::audit::{audit_applied_policy, describe_pairing};
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::executor::{
    Executor, get_max_allocation_end, list_attempts_on_node, list_unfinished_launches,
};
use crate::federation::Federation;
use crate::join_tokens::{
    format_join_token_id, list_join_tokens, revoke_join_token, revoke_node_join_token,
};
use crate::origin::{GridView, Origin};
use crate::peers::{pair_with_peer, remove_peer, set_trust_endorsed};
use crate::policy::apply_policy;
use crate::record::{NodeCommand, SiteCommand};

pub(crate) fn handle_operator_request(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    caller: Caller,
    request: OperatorRequest,
) -> RpcResult {
    let required_role =
        if matches!(request, OperatorRequest::Policy | OperatorRequest::AccountLeases(())) {
            Role::Monitor
        } else {
            Role::Operator
        };
    let caller = &authorize_role(context, federation, caller, required_role)?;
    let (response, action) = match request {
        OperatorRequest::Policy if context.get_role(caller)? < Role::Operator => {
            return Ok(Response::Policy(context.state.policy.redact_passwords()));
        }
        OperatorRequest::Policy => return Ok(Response::Policy(context.state.policy.clone())),
        OperatorRequest::AccountLeases(()) => {
            return Ok(Response::AccountLeases(executor.list_account_leases(context)));
        }
        OperatorRequest::ReleaseAccountLease(account) => {
            (Response::Done, executor.release_account_lease(context, &account)?)
        }
        OperatorRequest::ApplyPolicy { source, dry_run } => {
            let response = Response::PolicyApplyResult(Box::new(apply_policy(
                context, origin, executor, federation, caller, source, dry_run,
            )?));
            if !dry_run {
                audit_applied_policy(context, caller);
            }
            return Ok(response);
        }
        OperatorRequest::Node { node, action } => {
            let audit_text =
                format!("node {node}: {}", describe_node_action(&action, context.now.wall));
            (
                Response::AffectedJobs(apply_node_action(context, executor, &node, action)?),
                audit_text,
            )
        }
        OperatorRequest::AddJoinToken { role: join_role, secret_digest, valid_for } => {
            let id = format_join_token_id(&secret_digest);
            let action =
                format!("issue a token for {join_role}, valid for {valid_for}, with id {id}");
            context.log_site_command(SiteCommand::Invite {
                secret: secret_digest,
                join_role: join_role.clone(),
                expires: context.now.wall + valid_for,
            });
            (Response::Done, action)
        }
        OperatorRequest::JoinTokens(()) => {
            return Ok(Response::JoinTokens(list_join_tokens(context)));
        }
        OperatorRequest::RevokeJoinToken(id) => {
            revoke_join_token(context, &id)?;
            (Response::Done, format!("revoke join token {id}"))
        }
        OperatorRequest::AddPeer { peer, trust_endorsed, queues } => {
            let action = format!("{} at [{}]", describe_pairing(&peer), peer.addresses.join(", "));
            (
                pair_with_peer(context, origin, executor, federation, peer, trust_endorsed, queues)
                    .map(|()| Response::Done)?,
                action,
            )
        }
        OperatorRequest::TrustEndorsed { site, trust } => {
            set_trust_endorsed(context, origin, executor, federation, &site, trust)?;
            let verb = if trust { "trust" } else { "stop trusting" };
            (Response::Done, format!("{verb} the sites that {site} vouches for"))
        }
        OperatorRequest::RemovePeer { site, force } => (
            Response::AffectedJobs(remove_peer(
                context, origin, executor, federation, &site, force,
            )?),
            format!("remove peer {site}"),
        ),
        OperatorRequest::PeerLost(site) => {
            context.get_peer(&site)?;
            if context.is_reachable(&site) {
                return Err(RejectionCause::PeerReachable { site }.into());
            }
            let jobs = origin.mark_peer_lost(
                context,
                GridView::new(executor, federation),
                &site,
                "an operator declared the site lost",
            );
            (Response::AffectedJobs(jobs), format!("declare peer {site} lost"))
        }
        OperatorRequest::Audit(action) => (Response::Done, action),
    };
    context.log_audit_entry(caller, action);
    Ok(response)
}

fn apply_node_action(
    context: &mut LeaderContext<'_>,
    executor: &mut Executor,
    node: &NodeName,
    action: NodeAction,
) -> Result<Vec<JobId>, RequestError> {
    if !context.state.nodes.contains_key(node) {
        return Err(RequestError::UnknownNode(node.clone()));
    }
    let mut window = None;
    let command = match action {
        NodeAction::Maintenance(Some(maintenance))
            if maintenance.until.is_some_and(|until| until <= maintenance.from) =>
        {
            return Err(RequestError::from_invalid_value(
                "--until",
                "the time must be later than --from",
            ));
        }
        NodeAction::Maintenance(maintenance) => {
            window = maintenance;
            NodeCommand::Maintenance(maintenance)
        }
        NodeAction::MaintenanceQueue(is_assigned) => {
            window =
                is_assigned.then_some(MaintenanceWindow { from: context.now.wall, until: None });
            NodeCommand::MaintenanceQueue(is_assigned)
        }
        NodeAction::Drain { reason } => NodeCommand::Drain(Some(reason)),
        NodeAction::Resume => {
            executor.clear_launch_failures(node);
            NodeCommand::Drain(None)
        }
        NodeAction::Lost if executor.is_node_registered(node) => {
            return Err(RejectionCause::NodeReachable { node: node.clone() }.into());
        }
        NodeAction::Lost => {
            return Ok(executor.mark_node_lost(context, node, "an operator declared it lost"));
        }
        NodeAction::Remove if !list_unfinished_launches(context, node).is_empty() => {
            return Err(RejectionCause::NodeHasJobs { node: node.clone() }.into());
        }
        NodeAction::Remove => {
            executor.mark_node_lost(context, node, "an operator removed it");
            revoke_node_join_token(context, node);
            NodeCommand::Remove
        }
        NodeAction::SetScope(scope) => NodeCommand::Scope(scope),
    };
    executor.update_node(context, node, command);
    let runs = list_attempts_on_node(context, node)
        .into_iter()
        .filter_map(|attempt| context.state.runs.get(&attempt));
    let overlaps_window = |run: &crate::state::Run| {
        // An overdue job still occupies the node.
        let end =
            get_max_allocation_end(context, run).max(context.now.wall + hansa_model::DurationMs(1));
        run.has_processes()
            && window.is_some_and(|maintenance| maintenance.overlaps_interval(run.launched, end))
    };
    Ok(runs
        .filter(|run| overlaps_window(run))
        .map(|run| run.assignment.attempt.job.clone())
        .collect())
}

fn describe_node_action(action: &NodeAction, now: TimestampMs) -> String {
    match action {
        NodeAction::Maintenance(None) => "clear maintenance".into(),
        NodeAction::Maintenance(Some(MaintenanceWindow { from, until })) => {
            let duration = until.map_or("until cleared".into(), |until| {
                format!("for {}", until.duration_since(*from))
            });
            format!("maintenance in {}, {duration}", from.duration_since(now))
        }
        NodeAction::MaintenanceQueue(true) => "give to the maintenance queue".into(),
        NodeAction::MaintenanceQueue(false) => "take from the maintenance queue".into(),
        NodeAction::Drain { reason } => format!("drain: {reason}"),
        NodeAction::Resume => "resume".into(),
        NodeAction::Lost => "declare lost".into(),
        NodeAction::Remove => "remove".into(),
        NodeAction::SetScope(scope) => format!("set {scope}"),
    }
}
