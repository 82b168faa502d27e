//! The global queues that a site may share with a peer, and those that it offers by default.

use super::{Policy, ValidationError};
use crate::{QueueName, QueueSet};

#[derive(Debug, thiserror::Error)]
#[error("{0} is not a global queue of this site")]
pub struct NotGlobalQueueError(QueueName);

impl Policy {
    /// Returns the global queues, including those that are draining.
    pub fn list_global_queues(&self) -> QueueSet {
        let global_queues = self.queues.iter().filter(|(_, queue)| queue.kind.is_exported());
        global_queues.map(|(name, _)| name.clone()).collect()
    }

    /// Returns the queues that an invitation offers unless it names others: the default queue if
    /// it is global, or its global targets if it is a routing queue.
    pub fn list_default_shared_queues(&self) -> QueueSet {
        let default_queue = self.default_queue.as_ref();
        let config = default_queue.and_then(|name| self.queues.get(name));
        let mut queues = self.list_global_queues();
        queues.retain(|name| {
            default_queue == Some(name) || config.is_some_and(|queue| queue.route_to.contains(name))
        });
        queues
    }

    pub fn check_queues_global(&self, queues: &QueueSet) -> Result<(), NotGlobalQueueError> {
        match queues.difference(&self.list_global_queues()).next() {
            Some(queue) => Err(NotGlobalQueueError(queue.clone())),
            None => Ok(()),
        }
    }

    pub(super) fn check_shared_queues(&self) -> Result<(), ValidationError> {
        for (peer, terms) in &self.peers.0 {
            if let Some(Err(error)) = terms.queues.as_ref().map(|set| self.check_queues_global(set))
            {
                return Err(ValidationError::from_key_path([peer.as_str(), "queues"], error));
            }
        }
        Ok(())
    }
}
