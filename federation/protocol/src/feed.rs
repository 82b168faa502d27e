//! Sends an origin's adverts and usage to one member of its queues as a numbered sequence of
//! deltas.
//!
//! A subscriber that detects a gap requests a full resend. Adverts are hints: a stale one causes a
//! rejected claim, never an incorrect run.

use std::sync::Arc;

use hansa_model::codec::NewVariant;
use hansa_model::{ClassId, DurationMs, EquivalenceClass, QueueSet, SiteName, UserId};
use hansa_scheduler::LendingLimits;
use serde::{Deserialize, Serialize};

/// Maximum items in one delta, so that even the largest classes fit in a frame.
const MAX_ITEMS_PER_DELTA: usize = 48;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FeedMessage {
    Delta(FeedDelta),
    /// The publisher's current position, so that the subscriber detects a lost final delta.
    Position(FeedPosition),
    /// Requests a full resend, because the message at this position revealed a gap.
    Resend(FeedPosition),
    /// From an executor: the estimated delay until each blocked class could start. Replaces its
    /// previous list.
    StartEstimates(Vec<(ClassId, DurationMs)>),
    /// From an executor: the reason why it declines a class, or `None` if it now accepts it.
    Declined(ClassId, Option<String>),
}

/// A position in a feed: a series id and a version within that series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedPosition {
    /// The series id, unique for each connection and leader.
    pub series: u64,
    pub version: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FeedDelta {
    pub position: FeedPosition,
    /// Whether the subscriber must discard all earlier adverts.
    pub is_reset: bool,
    pub items: Vec<FeedItem>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FeedItem {
    Advert(Advert),
    Withdrawn(ClassId),
    /// A user's decayed usage of the sender's nodes.
    Usage(UserId, u64),
    /// The queues that the sender consents to share with the receiver. It begins each full feed.
    ConsentedQueues(#[serde(with = "NewVariant::<2>")] QueueSet),
    /// The limits that the sender applies to the subscriber's jobs.
    LendingLimits(#[serde(with = "NewVariant::<2>")] LendingLimits),
}

/// The jobs of one equivalence class that could be granted now. It never includes a script or an
/// environment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advert {
    pub class: Arc<EquivalenceClass>,
    pub count: u64,
    /// Age of the oldest job. `newest_age` is that of the newest.
    pub oldest_age: DurationMs,
    pub newest_age: DurationMs,
    /// The sites that may keep a backfill reservation for these jobs.
    pub reserving_sites: Vec<SiteName>,
}

/// The origin's side of a feed.
#[derive(Debug)]
pub struct Publisher {
    position: FeedPosition,
    last_reset_version: u64,
}

impl Publisher {
    pub fn new(series: u64) -> Self {
        Self { position: FeedPosition { series, version: 0 }, last_reset_version: 0 }
    }

    pub fn build_position_message(&self) -> FeedMessage {
        FeedMessage::Position(self.position)
    }

    /// Splits `items` into numbered deltas. If `is_reset` is set, `items` must be the complete
    /// state.
    pub fn publish_items(&mut self, items: &[FeedItem], mut is_reset: bool) -> Vec<FeedMessage> {
        let mut batches: Vec<_> = items.chunks(MAX_ITEMS_PER_DELTA).collect();
        if is_reset {
            self.last_reset_version = self.position.version + 1;
            batches.resize(batches.len().max(1), &[]);
        }
        let build_delta = |items: &[FeedItem]| {
            self.position.version += 1;
            let is_reset = std::mem::take(&mut is_reset);
            FeedMessage::Delta(FeedDelta {
                position: self.position,
                is_reset,
                items: items.to_vec(),
            })
        };
        batches.into_iter().map(build_delta).collect()
    }

    /// Returns false if a reset that covers `gap` has already been sent.
    pub fn should_resend(&self, gap: FeedPosition) -> bool {
        gap.series != self.position.series || gap.version >= self.last_reset_version
    }
}

/// The queue member's side of a feed.
#[derive(Debug, Default)]
pub struct Subscriber {
    position: Option<FeedPosition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeltaOrder {
    Apply,
    Stale,
    /// Earlier deltas are missing. Respond with [`FeedMessage::Resend`].
    Gap,
}

impl Subscriber {
    pub fn receive_delta(&mut self, delta: &FeedDelta) -> DeltaOrder {
        let applied_version = self.get_applied_version(delta.position.series);
        if applied_version.is_some_and(|applied_version| applied_version >= delta.position.version)
        {
            DeltaOrder::Stale
        } else if delta.is_reset
            || applied_version
                .is_some_and(|applied_version| applied_version + 1 == delta.position.version)
        {
            self.position = Some(delta.position);
            DeltaOrder::Apply
        } else {
            DeltaOrder::Gap
        }
    }

    pub fn is_lagging(&self, position: FeedPosition) -> bool {
        self.get_applied_version(position.series)
            .is_none_or(|applied_version| applied_version < position.version)
    }

    fn get_applied_version(&self, series: u64) -> Option<u64> {
        self.position.filter(|position| position.series == series).map(|position| position.version)
    }
}
