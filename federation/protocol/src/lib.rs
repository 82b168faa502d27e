//! Messages between sites, and the state needed to exchange them.
//!
//! Five protocols share one connection:
//!
//! - [`GossipMessage`] distributes each site's signed record to every site's [`SiteDirectory`].
//! - A [feed](Publisher) sends pending jobs to a queue's members as versioned deltas.
//! - [`DispatchMessage`] sends an attempt from its origin to an executor, and its result back.
//! - [`DependencyMessage`] reports a job's state to a site whose jobs depend on it.
//! - [`PeerRequest`] is an RPC whose response is not persisted.
//!
//! Any message may be lost, duplicated or delayed. Messages carry no sender; the connection
//! identifies it.

mod dependency;
mod directory;
mod dispatch;
mod feed;
mod record;
mod rpc;
mod start_estimate;

pub use dependency::{
    DependencyCondition, DependencyMessage, DependencyState, MAX_DEPENDENCIES_PER_MESSAGE,
    RemoteDependency,
};
pub use directory::{DirectoryEntry, GossipMessage, SiteDirectory};
pub use dispatch::{
    AttemptKey, AttemptPlacement, AttemptRange, AttemptStatus, AttemptTelemetry, DispatchMessage,
    GrantedJob, ResultClassification,
};
pub use feed::{
    Advert, DeltaOrder, FeedDelta, FeedItem, FeedMessage, FeedPosition, Publisher, Subscriber,
};
use hansa_model::codec::NewVariant;
pub use record::{LinkStats, QueueMembership, RecordVersion, SignedRecord, SiteLoad, SiteRecord};
pub use rpc::{PeerRequest, PeerResponse};
use serde::{Deserialize, Serialize};
pub use start_estimate::StartEstimates;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    Gossip(GossipMessage),
    Feed(FeedMessage),
    Dispatch(DispatchMessage),
    Request { id: u64, request: PeerRequest },
    Response { id: u64, response: PeerResponse },
    Dependency(#[serde(with = "NewVariant::<2>")] DependencyMessage),
}

impl From<GossipMessage> for PeerMessage {
    fn from(message: GossipMessage) -> Self {
        Self::Gossip(message)
    }
}

impl From<FeedMessage> for PeerMessage {
    fn from(message: FeedMessage) -> Self {
        Self::Feed(message)
    }
}

impl From<DispatchMessage> for PeerMessage {
    fn from(message: DispatchMessage) -> Self {
        Self::Dispatch(message)
    }
}

impl From<DependencyMessage> for PeerMessage {
    fn from(message: DependencyMessage) -> Self {
        Self::Dependency(message)
    }
}
