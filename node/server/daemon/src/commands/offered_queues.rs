//! Selects the queues that an invitation offers, and those that the joining site accepts.

use hansa_model::policy::{NotGlobalQueueError, Policy};
use hansa_model::{QueueName, QueueSet, Version, join_queue_names};

use crate::engine::ReplicaStatus;

/// The queue that an invitation without a queue list offers. It is the default queue of a new site,
/// so that format version 1 can parse the usual invitation.
const IMPLICIT_QUEUE: &str = "grid";

#[derive(Debug, thiserror::Error)]
pub(super) enum OfferError {
    #[error(transparent)]
    NotGlobal(#[from] NotGlobalQueueError),
    #[error(
        "the invitation does not offer queue {queue}; it offers [{}]",
        join_queue_names(offered, ", ")
    )]
    NotOffered { queue: QueueName, offered: QueueSet },
    #[error(
        "the site cannot pair until all of its replicas are upgraded: format version 1 would share \
         every global queue"
    )]
    SiteVersionTooOld,
}

/// Returns the `requested` queues, or by default the default queue.
pub(super) fn select_offered_queues(
    policy: &Policy,
    requested: Option<QueueSet>,
) -> Result<QueueSet, OfferError> {
    let queues = requested.unwrap_or_else(|| policy.list_default_shared_queues());
    policy.check_queues_global(&queues)?;
    Ok(queues)
}

/// Returns the queue list of an invitation that offers `queues`.
pub(super) fn to_invitation_list(queues: QueueSet) -> Option<QueueSet> {
    Some(queues).filter(|queues| !queues.iter().map(QueueName::as_str).eq([IMPLICIT_QUEUE]))
}

/// Returns the `requested` queues, or by default each `offered` queue that is global in `policy`.
///
/// An invitation of format version 1 offers every queue and has no list, so without a list any
/// queue may be requested, and the default queue replaces a missing `IMPLICIT_QUEUE`.
pub(super) fn select_accepted_queues(
    policy: &Policy,
    offered: Option<&QueueSet>,
    requested: Option<QueueSet>,
) -> Result<QueueSet, OfferError> {
    let global_queues = policy.list_global_queues();
    match (offered, requested) {
        (Some(offered), Some(requested))
            if let Some(queue) = requested.difference(offered).next().cloned() =>
        {
            Err(OfferError::NotOffered { queue, offered: offered.clone() })
        }
        (Some(offered), None) => Ok(offered & &global_queues),
        (None, None) if let Some(queue) = global_queues.get(IMPLICIT_QUEUE) => {
            Ok([queue.clone()].into())
        }
        (_, requested) => select_offered_queues(policy, requested),
    }
}

/// Returns `queues` as the site's format version can log them. Version 1 has no queue list.
pub(super) fn to_logged_queues(
    status: &ReplicaStatus,
    queues: &QueueSet,
) -> Result<Option<QueueSet>, OfferError> {
    if status.version >= Version::QUEUE_CONSENT {
        Ok(Some(queues.clone()))
    } else if *queues == status.policy.list_global_queues() {
        Ok(None)
    } else {
        Err(OfferError::SiteVersionTooOld)
    }
}

impl From<OfferError> for hansa_model::RequestError {
    fn from(error: OfferError) -> Self {
        Self::from_conflict(error)
    }
}
