//! Claims remote jobs and handles their origins' grants.
//!
//! A grant is valid only while its claim is open. A claim is closed by the first response, a
//! timeout, a disconnection or a leader change, and is never reopened.

use hansa_api::Assignment;
use hansa_model::vm::VmMode;
use hansa_model::{
    AttemptControl, AttemptId, ClaimId, DurationMs, ExitReason, FileAccess, Invariant,
    NodeAssignment, NodeName, Placement, SiteName, StartKind, TimestampMs, UserName,
};
use hansa_protocol::{DispatchMessage, GrantedJob};
use hansa_scheduler::{AllocationId, MappedClass, StartDecision};

use super::Executor;
use super::error::GrantError;
use super::recovery_report::report_unknown_attempt;
use crate::context::{LeaderContext, Timer};

/// The bit width of the claim counter, which follows the leader generation in a claim serial.
const CLAIM_COUNTER_BITS: u32 = 40;
/// The number of consecutive timeouts after which the claim timeout stops doubling.
const MAX_TIMEOUT_DOUBLINGS: u32 = 5;
/// The number of consecutive unfilled claims after which each advert with a further unfilled claim
/// is paused until no claim is open. Otherwise claims could always hold some CPU and starve a wide
/// job.
const MAX_UNFILLED_CLAIMS: u32 = 3;
const CLAIM_BACKOFF_DELAY: DurationMs = DurationMs(100);

pub(super) struct Claim {
    origin: SiteName,
    /// The claimed classes. The allocation is made for the first class.
    mapped_classes: Vec<MappedClass>,
    allocation_id: AllocationId,
    placement: Placement,
    kind: StartKind,
    expires: TimestampMs,
    /// Whether the claim has been sent to the origin. False until a node has checked the account.
    is_sent: bool,
}

impl Claim {
    /// Returns the node that would run the script, and the account to run it as.
    fn get_target(&self) -> Option<(&NodeName, &UserName)> {
        Some((&self.placement.first()?.node, &self.mapped_classes.first()?.account))
    }
}

impl Executor {
    pub fn open_claim(&mut self, context: &mut LeaderContext<'_>, mut start: StartDecision) {
        let origin = start.mapped_class.class.owner.site.clone();
        // An earlier start of the same cycle may have taken the class's pool account.
        if self.select_pool_account(context, &mut start.mapped_class).is_err() {
            return context.scheduler.release_allocation(start.allocation, None);
        }
        self.claim_count += 1;
        let serial = context.state.leader_generation << CLAIM_COUNTER_BITS | self.claim_count;
        let id = ClaimId { epoch: context.state.epoch, serial };
        let timeout_count =
            self.get_remote_queue(&origin).claim_timeout_count.min(MAX_TIMEOUT_DOUBLINGS);
        self.count_claim(context, &origin, start.mapped_class.id, true);
        self.hold_pool_account(context, id, &start.mapped_class);
        let is_ready = |mapped_class: &&MappedClass| {
            let is_checked = |slice: &NodeAssignment| {
                self.get_account_check(&slice.node, &mapped_class.account).is_none()
            };
            let is_available = |slice: &NodeAssignment| {
                !self
                    .launch_failures
                    .get_excluded_accounts(&slice.node, context.now.monotonic)
                    .contains(&mapped_class.account)
            };
            let is_usable = mapped_class.account == start.mapped_class.account
                || start.placement.first().is_some_and(is_checked)
                    && start.placement.iter().all(is_available);
            // The claim holds only the pool account of its first class.
            let is_held = mapped_class.class.owner == start.mapped_class.class.owner
                && mapped_class.account == start.mapped_class.account
                || !context.get_policy().is_pool_account(&mapped_class.account);
            is_usable && is_held && !self.is_throttled(&mapped_class.class)
        };
        let alternatives =
            start.alternatives.iter().filter_map(|id| self.find_claimable_class(&origin, id));
        let alternatives: Vec<_> = alternatives.filter(is_ready).cloned().collect();
        let claim = Claim {
            mapped_classes: [start.mapped_class].into_iter().chain(alternatives).collect(),
            origin,
            allocation_id: start.allocation,
            placement: start.placement,
            kind: start.kind,
            expires: context.now.monotonic
                + context.intervals.claim_timeout.saturating_mul(1 << timeout_count),
            is_sent: false,
        };
        self.claims.insert(id, claim);
        self.resend_claim(context, id);
    }

    pub fn resend_claim(&mut self, context: &mut LeaderContext<'_>, id: ClaimId) {
        let Some(claim) = self.claims.get(&id) else { return };
        let (origin, class_ids) = (
            claim.origin.clone(),
            claim.mapped_classes.iter().map(|mapped_class| mapped_class.id).collect(),
        );
        if claim.expires <= context.now.monotonic {
            self.get_remote_queue(&origin).claim_timeout_count += 1;
            return self.drop_claim(context, id);
        }
        let retry_delay =
            claim.expires.duration_since(context.now.monotonic).min(context.intervals.resend);
        let target = claim.get_target().filter(|_| !claim.is_sent);
        let check = target.and_then(|(node, account)| {
            Some((node.clone(), self.get_account_check(node, account)?))
        });
        context.start_timer(Timer::Claim(id), retry_delay);
        if let Some((node, message)) = check {
            return context.send_to_agent(&node, message);
        }
        self.claims.entry(id).and_modify(|claim| claim.is_sent = true);
        context.send_to_site(&origin, DispatchMessage::Claim { claim: id, classes: class_ids });
    }

    /// Returns the claims that wait for `node` to check `account`.
    pub(super) fn list_unsent_claims(&self, node: &NodeName, account: &UserName) -> Vec<ClaimId> {
        let claims = self.claims.iter();
        let unsent = claims
            .filter(|(_, claim)| !claim.is_sent && claim.get_target() == Some((node, account)));
        unsent.map(|(id, _)| *id).collect()
    }

    /// Closes claim `id` and counts it as unfilled.
    pub(super) fn drop_claim(&mut self, context: &mut LeaderContext<'_>, id: ClaimId) {
        let origin = self.claims.get(&id).map(|claim| claim.origin.clone());
        if let Some(claim) = origin.and_then(|origin| self.close_claim(context, &origin, id)) {
            self.count_unfilled_claim(context, &claim);
        }
    }

    fn close_claim(
        &mut self,
        context: &mut LeaderContext<'_>,
        origin: &SiteName,
        id: ClaimId,
    ) -> Option<Claim> {
        self.claims.get(&id).filter(|claim| claim.origin == *origin)?;
        let claim = self.claims.remove(&id)?;
        context.timers.cancel_timer(Timer::Claim(id));
        context.scheduler.release_allocation(claim.allocation_id, None);
        let first_class = claim.mapped_classes.first()?;
        self.release_pool_account_hold(context, id, &first_class.account);
        self.count_claim(context, origin, first_class.id, false);
        Some(claim)
    }

    pub fn close_origin_claims(&mut self, context: &mut LeaderContext<'_>, origin: &SiteName) {
        let claim_ids: Vec<ClaimId> = self.claims.keys().copied().collect();
        for id in claim_ids {
            self.close_claim(context, origin, id);
        }
    }

    pub fn handle_claim_rejection(
        &mut self,
        context: &mut LeaderContext<'_>,
        origin: &SiteName,
        id: ClaimId,
    ) {
        if let Some(claim) = self.close_claim(context, origin, id) {
            self.get_remote_queue(origin).claim_timeout_count = 0;
            self.count_unfilled_claim(context, &claim);
        }
    }

    fn count_unfilled_claim(
        &mut self,
        context: &mut LeaderContext<'_>,
        Claim { origin, mapped_classes, .. }: &Claim,
    ) {
        let queue = self.get_remote_queue(origin);
        queue.unfilled_claim_count += 1;
        if let Some(mapped_class) =
            mapped_classes.first().filter(|_| queue.unfilled_claim_count >= MAX_UNFILLED_CLAIMS)
        {
            self.pause_advert(context, origin, mapped_class.id);
            context.start_timer(Timer::ClaimBackoff(origin.clone()), CLAIM_BACKOFF_DELAY);
        }
    }

    pub fn end_claim_backoff(&mut self, context: &mut LeaderContext<'_>, origin: &SiteName) {
        let is_claimed = self.claims.values().any(|claim| claim.origin == *origin);
        let unfilled_claim_count = &mut self.get_remote_queue(origin).unfilled_claim_count;
        if is_claimed && *unfilled_claim_count >= MAX_UNFILLED_CLAIMS {
            return context.start_timer(Timer::ClaimBackoff(origin.clone()), CLAIM_BACKOFF_DELAY);
        }
        *unfilled_claim_count = 0;
        self.resume_peer_adverts(context, origin);
    }

    pub fn handle_grant(
        &mut self,
        context: &mut LeaderContext<'_>,
        id: ClaimId,
        attempt: AttemptId,
        control: &AttemptControl,
        job: GrantedJob,
    ) {
        if context.state.runs.contains_key(&attempt) {
            return self.handle_control_update(context, attempt, control);
        }
        if id.epoch != context.state.epoch && Invariant::RestoredExecutor.is_enforced() {
            return self.handle_control_update(context, attempt, control);
        }
        let origin = attempt.job.site.clone();
        let open_claim = self.claims.iter().find(|(_, claim)| claim.origin == origin);
        let id = open_claim
            .filter(|_| !Invariant::OpenClaim.is_enforced())
            .map_or(id, |(&open_id, _)| open_id);
        let Some(claim) = self.close_claim(context, &origin, id) else {
            return report_unknown_attempt(
                context,
                attempt,
                ExitReason::NotStarted("the claim had closed".into()),
            );
        };
        let accepted = if control.stop {
            Err(GrantError::AlreadyStopped)
        } else {
            self.accept_grant(context, &claim, &attempt, job)
        };
        match accepted {
            Ok(()) => {
                self.get_remote_queue(&origin).unfilled_claim_count = 0;
                self.apply_origin_control(context, &attempt, control);
            }
            Err(cause) => {
                self.count_unfilled_claim(context, &claim);
                report_unknown_attempt(context, attempt, ExitReason::NotStarted(cause.to_string()));
            }
        }
    }

    fn accept_grant(
        &mut self,
        context: &mut LeaderContext<'_>,
        claim: &Claim,
        attempt: &AttemptId,
        job: GrantedJob,
    ) -> Result<(), GrantError> {
        self.get_remote_queue(&claim.origin).claim_timeout_count = 0;
        let mapped_class = check_grant(context, claim, &job)?;
        if Invariant::SameRequest.is_enforced() {
            context.scheduler.check_placement(context.now.wall, &mapped_class, &claim.placement)?;
        }
        let placement =
            self.avoid_failed_nodes(context, &attempt.job, &mapped_class, claim.placement.clone());
        let allocation_id = context.scheduler.allocate_resources(
            &mapped_class,
            placement.clone(),
            context.now.wall,
        );
        self.acquire_account_lease(context, &mapped_class);
        let assignment = Assignment {
            attempt: attempt.clone(),
            class: mapped_class.class,
            payload: context.store_payload(&job.payload),
            account: mapped_class.account,
            is_remote: true,
            needs_file_transfer: job.spec.files.is_portable(),
            spec: job.spec,
            placement,
            start_kind: claim.kind,
            cluster_member: None,
        };
        self.launch_assignment(context, assignment, allocation_id);
        Ok(())
    }

    pub fn handle_control_update(
        &mut self,
        context: &mut LeaderContext<'_>,
        attempt: AttemptId,
        control: &AttemptControl,
    ) {
        if context.state.runs.contains_key(&attempt) {
            self.apply_origin_control(context, &attempt, control);
            self.send_status(context, &attempt);
        } else if !context.state.is_awaiting_agents() {
            let cause = format!("{} has no record of it, and it may have run", context.state.name);
            report_unknown_attempt(context, attempt, ExitReason::Lost(cause));
        }
    }
}

/// Verifies that `job` matches `claim`. The executor trusts an origin's user names, but checks that
/// the granted request is the claimed request.
fn check_grant(
    context: &LeaderContext<'_>,
    claim: &Claim,
    job: &GrantedJob,
) -> Result<MappedClass, GrantError> {
    let mapped_class = claim
        .mapped_classes
        .iter()
        .find(|candidate| candidate.id == job.class_id || !Invariant::SameRequest.is_enforced());
    let mapped_class = mapped_class.ok_or(GrantError::NotClaimed)?;
    job.spec.validate_options().and_then(|()| job.payload.validate_payload())?;
    let is_same = job.spec.request == mapped_class.class.request
        && job.spec.has_stage_in() == mapped_class.class.has_stage_in;
    if !is_same && Invariant::SameRequest.is_enforced() {
        return Err(GrantError::RequestMismatch);
    }
    match job.spec.request.get_vm_mode() {
        None => {}
        Some(VmMode::Dedicated(_)) if job.spec.files.sandbox => job.spec.validate_vm_options()?,
        Some(_) => {
            return Err(GrantError::ForbiddenVm);
        }
    }
    if context.get_policy().get_file_access(&job.spec.files) == FileAccess::OriginOnly {
        return Err(GrantError::UnsharedPath);
    }
    Ok(mapped_class.clone())
}
