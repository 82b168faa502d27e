//! Accepts, corrects or rejects a job under a site's policy, applying the built-in rules and then
//! the verifier script.

mod bounds;
mod client_script;
mod constraints;
mod load;
mod parallel_environment;
mod result;
mod rules;
mod script;

use std::sync::Arc;

pub use client_script::{serve_client_script, verify_with_client_script};
use hansa_model::policy::{AclSubject, Policy, PolicyError, PolicySource, ValidationError};
use hansa_model::{
    ByteSize, Caller, DurationMs, EquivalenceClass, JobSpec, QueueName, ResourceRequest, Role,
    SiteName, UserId,
};
use hansa_scheduler::SchedulerPlugin;
use hansa_scripts::{ScriptScheduler, Submitter};
pub use load::{LoadError, load_policy};
pub use result::{Correction, Rejection, RemoteJobError};

use crate::rules::{RuleEvaluator, VerifyMode};
use crate::script::ScriptVerifier;

/// Returns whether a resource that the policy does not define exists for jobs of a queue, because a
/// node reports it or another member of the queue defines it.
pub type ExternalResourceLookup<'a> = &'a dyn Fn(&QueueName, &str) -> bool;

pub struct Verifier {
    site: SiteName,
    policy: Arc<Policy>,
    source: PolicySource,
    script: Option<ScriptVerifier>,
}

impl Verifier {
    /// Parses and validates a policy, and checks that each of its scripts loads.
    pub fn new(site: SiteName, source: &PolicySource) -> Result<Self, PolicyError> {
        let verifier = Self::from_accepted_policy(site, source)?;
        verifier.check_scripts().map_err(|error| error.into_policy_error(source))?;
        Ok(verifier)
    }

    /// Creates a verifier for a previously accepted policy. Scripts load on first use, so a broken
    /// script cannot prevent a restart.
    pub fn from_accepted_policy(
        site: SiteName,
        source: &PolicySource,
    ) -> Result<Self, PolicyError> {
        let policy = Arc::new(Policy::parse(source)?);
        let script = policy.scripts.verifier.as_ref().and_then(|path| {
            Some(ScriptVerifier::new(
                "the site's",
                path,
                source.scripts.get(path)?,
                &policy.scripts,
            ))
        });
        Ok(Self { site, policy, source: source.clone(), script })
    }

    fn check_scripts(&self) -> Result<(), ValidationError> {
        let mut plugin = ScriptScheduler::new(&self.policy, &self.source);
        for reference in self.policy.scripts.iter_references() {
            let load_result = if reference.is_verifier {
                self.script.as_ref().map_or(Ok(()), ScriptVerifier::check_script_loads)
            } else {
                plugin.as_mut().map_or(Ok(()), |plugin| plugin.check_script(reference.path))
            };
            load_result.map_err(|error| reference.build_error(error.to_string()))?;
        }
        let zone_result = plugin.as_ref().map_or(Ok(()), ScriptScheduler::check_time_zone);
        zone_result.map_err(|cause| ValidationError::from_key_path(["scripts", "time_zone"], cause))
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// Creates the scheduler plugin for the site's scheduling scripts, if it has any.
    pub fn create_scheduler_plugin(&self) -> Option<Box<dyn SchedulerPlugin>> {
        Some(Box::new(ScriptScheduler::new(&self.policy, &self.source)?))
    }

    /// Calls [`Self::verify_job_with_lookup`], accepting only resources that this policy defines.
    pub fn verify_job(
        &self,
        caller: &Caller,
        spec: &mut JobSpec,
    ) -> Result<Vec<Correction>, Rejection> {
        self.verify_job_with_lookup(caller, spec, &|_, _| false)
    }

    /// Verifies a new job. An accepted job has a queue, a walltime and memory, and verifying it
    /// again changes nothing. On rejection, `spec` may be partially corrected.
    pub fn verify_job_with_lookup(
        &self,
        caller: &Caller,
        spec: &mut JobSpec,
        external_lookup: ExternalResourceLookup,
    ) -> Result<Vec<Correction>, Rejection> {
        self.verify_local_job(caller, VerifyMode::Submit, spec, external_lookup)
    }

    /// Verifies a job updated by `qalter` or `qmove`. A queue, project or group that is unchanged
    /// from `before` is not rechecked, so the job may remain in a queue that no longer accepts it.
    pub fn verify_updated_job(
        &self,
        owner: &Caller,
        before: &JobSpec,
        spec: &mut JobSpec,
        external_lookup: ExternalResourceLookup,
    ) -> Result<Vec<Correction>, Rejection> {
        let queue = before.queue.as_ref().and_then(|name| self.policy.queues.get(name));
        // Clear a `rerun_after` inherited from the old queue, so the new queue's default applies.
        if queue.is_some_and(|queue| queue.rerun_after == before.rerun_after)
            && spec.rerun_after == before.rerun_after
        {
            spec.rerun_after = None;
        }
        self.verify_local_job(owner, VerifyMode::Update(before), spec, external_lookup)
    }

    fn verify_local_job(
        &self,
        caller: &Caller,
        mode: VerifyMode,
        spec: &mut JobSpec,
        external_lookup: ExternalResourceLookup,
    ) -> Result<Vec<Correction>, Rejection> {
        let id = UserId { name: caller.name.clone(), site: self.site.clone() };
        let subject = AclSubject { id: Some(&id), ..caller.into() };
        let role = self.policy.get_role(caller).unwrap_or(Role::User);
        let evaluator =
            RuleEvaluator { policy: &self.policy, subject, role, mode, external_lookup };
        let mut corrections = evaluator.apply_rules(spec)?;
        if let Some(script) = &self.script {
            let (user, groups) = (&caller.name, caller.groups.as_slice());
            let submitter = Submitter { user, site: Some(&self.site), groups, is_remote: false };
            if script.apply_script(submitter, spec, &mut corrections)? {
                corrections.extend(evaluator.apply_rules(spec)?);
            }
        }
        Ok(corrections)
    }

    /// Checks that this site would run a remote job exactly as requested. Remote jobs are never
    /// corrected.
    pub fn check_remote_job(&self, class: &EquivalenceClass) -> Result<(), RemoteJobError> {
        let owner = &class.owner;
        let account = self.policy.map_remote_user(owner);
        if account.is_none() && self.policy.find_account_pool(owner).is_none() {
            return Err(RemoteJobError::UnmappedOwner(owner.clone()));
        }
        // The origin sets walltime and memory. Without them the job would be unbounded at this
        // site.
        let ResourceRequest { walltime, chunks, .. } = &class.request;
        if *walltime == DurationMs::ZERO || chunks.iter().any(|chunk| chunk.mem == ByteSize::ZERO) {
            return Err(RemoteJobError::UnboundedRequest);
        }
        let subject =
            AclSubject { account: account.as_ref(), id: Some(owner), ..AclSubject::default() };
        // Accept unknown resources here; the scheduler's matcher reports them.
        let (policy, mode, external_lookup) =
            (&*self.policy, VerifyMode::Remote, &|_: &_, _: &_| true);
        let evaluator = RuleEvaluator { policy, subject, role: Role::User, mode, external_lookup };
        let mut spec = evaluator.build_remote_job_spec(class);
        evaluator.apply_rules(&mut spec)?;
        let submitter =
            Submitter { user: &owner.name, site: Some(&owner.site), groups: &[], is_remote: true };
        if let Some(script) = &self.script {
            script.check_remote_job(submitter, &mut spec)?;
        }
        Ok(())
    }
}
