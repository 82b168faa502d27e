//! Runs a site's state machine on Raft. The crate reads no clock, socket or file, so the server and
//! the simulator run the same code, each with its own [`ReplicaStorage`].
//!
//! The leader applies its records when it proposes them, so that a submission and its launch share
//! one sync. Its [`Site`](hansa_site::Site) is therefore ahead of the committed log, which must not
//! be observable: outputs, writes and snapshots wait for their entry to commit, and a leader that
//! steps down in between reloads the site from committed state.
//!
//! A new or lagging replica installs an *archive* of another replica's whole storage: snapshot,
//! log, payloads and history. A backup has the same format.

mod bootstrap;
mod consensus;
mod interface;
mod leader;
mod log;
mod members;
mod overlay;
mod replica;
mod snapshots;
mod state_machine;
mod storage;

pub use bootstrap::{bootstrap_storage, prepare_joined_storage, prepare_restored_storage};
pub use hansa_model::ReplicaId;
pub use hansa_site::RecurrenceError;
pub use interface::{RaftMessage, ReplicaAction, ReplicaConfig, ReplicaServices, StubServices};
pub use members::{Member, Membership, MembershipChange};
pub use replica::Replica;
pub use snapshots::{PendingSnapshot, SavedSnapshot};
pub use storage::{
    EntryKind, LogEntry, LogId, RaftMetadata, ReplicaStorage, ReplicaStorageError, StoredSnapshot,
};
