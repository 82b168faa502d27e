//! Queue consent: a global queue is shared with a peer only if both sites consent.
//!
//! Each site enforces its own consent. It also announces that consent in its feed, so that the peer
//! sends no useless advert and can tell its users why a job waits.

use hansa_model::policy::Policy;
use hansa_model::{EquivalenceClass, Invariant, QueueName, QueueSet, SiteName};
use hansa_scheduler::PendingReason;

use super::Federation;
use crate::context::LeaderContext;

/// The reason that a job may not be offered to a peer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConsentError {
    #[error("{grantor} does not share queue {queue} with {grantee}")]
    QueueNotShared { grantor: SiteName, grantee: SiteName, queue: QueueName },
    #[error("{}", PendingReason::SiteExcluded)]
    SiteExcluded,
}

/// Checks that this site consents under `policy` to share `queue` with the peer `site`.
pub(crate) fn check_local_consent(
    context: &LeaderContext<'_>,
    policy: &Policy,
    site: &SiteName,
    queue: &QueueName,
) -> Result<(), ConsentError> {
    let is_agreed = |site: &SiteName| {
        let peer = context.state.peers.get(site);
        peer.is_some_and(|peer| peer.queues.as_ref().is_none_or(|set| set.contains(queue)))
    };
    let get_stated_consent = |site: &SiteName| {
        policy.get_peer_term(site, |terms| Some(terms.queues.as_ref()?.contains(queue)))
    };
    // A queue that is withdrawn from an endorser is also withdrawn from the sites that it endorses.
    let is_shared_with_endorser = || {
        let endorser = context.state.peers.get(site).and_then(|peer| peer.endorsed_by.as_ref());
        endorser.is_none_or(|name| get_stated_consent(name).unwrap_or_else(|| is_agreed(name)))
    };
    let has_consent =
        get_stated_consent(site).unwrap_or_else(|| is_agreed(site) && is_shared_with_endorser());
    if has_consent || !Invariant::QueueConsent.is_enforced() {
        return Ok(());
    }
    let (grantor, grantee) = (context.state.name.clone(), site.clone());
    Err(ConsentError::QueueNotShared { grantor, grantee, queue: queue.clone() })
}

/// Returns the global queues that this site consents to share with the peer `site`.
pub(crate) fn list_consented_queues(context: &LeaderContext<'_>, site: &SiteName) -> QueueSet {
    let policy = context.get_policy();
    let mut queues = policy.list_global_queues();
    queues.retain(|queue| check_local_consent(context, policy, site, queue).is_ok());
    queues
}

impl Federation {
    /// Stores the `queues` that `site` consents to share. `None` means that they are unknown.
    pub fn set_peer_consent(&mut self, site: &SiteName, queues: Option<QueueSet>) {
        match queues {
            Some(queues) => self.peer_consents.insert(site.clone(), queues),
            None => self.peer_consents.remove(site),
        };
    }

    /// Whether the peer `site` consents to share `queue`, or has not announced its consent.
    fn has_peer_consent(&self, site: &SiteName, queue: &QueueName) -> bool {
        self.peer_consents.get(site).is_none_or(|queues| queues.contains(queue))
    }

    /// Checks that this site under `policy`, the peer `site` and the jobs' owner all allow jobs of
    /// `class` to run at `site`.
    pub fn check_class_consent(
        &self,
        context: &LeaderContext<'_>,
        policy: &Policy,
        site: &SiteName,
        class: &EquivalenceClass,
    ) -> Result<(), ConsentError> {
        class.request.sites.allows_site(site).ok_or(ConsentError::SiteExcluded)?;
        check_local_consent(context, policy, site, &class.queue)?;
        self.has_peer_consent(site, &class.queue).ok_or_else(|| ConsentError::QueueNotShared {
            grantor: site.clone(),
            grantee: context.state.name.clone(),
            queue: class.queue.clone(),
        })
    }

    /// Whether the peer `site` also has the global queue `queue`, and both sites consent to share it.
    pub fn is_queue_shared(
        &self,
        context: &LeaderContext<'_>,
        site: &SiteName,
        queue: &QueueName,
    ) -> bool {
        self.get_site_record(site).is_some_and(|record| record.queues.contains_key(queue))
            && self.can_exchange_jobs(context, site)
            && self.has_peer_consent(site, queue)
            && check_local_consent(context, context.get_policy(), site, queue).is_ok()
    }

    pub fn list_shared_queues(&self, context: &LeaderContext<'_>, site: &SiteName) -> QueueSet {
        let mut queues = context.get_policy().list_global_queues();
        queues.retain(|queue| self.is_queue_shared(context, site, queue));
        queues
    }
}
