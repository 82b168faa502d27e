//! A replica's storage: log, payloads and history in one SQLite file, and snapshots in separate
//! files.
//!
//! [`Store`] is owned by the replica's thread. [`StoreReader`] is for other threads, and never
//! blocks the replica. Every stored value has a checksum, which is verified on each read.

mod archive;
mod checksum;
mod error;
mod files;
mod history;
mod log;
mod reader;
mod store;
mod usage;

pub use archive::StoreArchive;
pub use hansa_replica::ReplicaStorageError;
pub use reader::StoreReader;
pub use store::Store;
