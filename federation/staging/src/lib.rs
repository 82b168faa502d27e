//! Resumable, checksummed transfers of files and directories over any byte stream.
//!
//! One end calls [`send_files`] with a list of sources and the other calls [`receive_files`] with
//! its own list of destinations; the lists are paired by index. Both block, and both open paths
//! with the credentials of the calling process, which should already have switched to the job's
//! user.
//!
//! The protocol:
//!
//! 1. The sender sends a `FileList` of up to 256 entries. The receiver creates its directories and
//!    symlinks.
//!
//! 2. The receiver sends a `FileRequest` per file, with the length and hash of the data that it
//!    already has.
//!
//! 3. The sender sends the missing bytes and a hash. The receiver writes hidden partial files,
//!    syncs them together and renames them. Steps 1 to 3 repeat for each further list.
//!
//! 4. The receiver sends a `TransferReport` of what is durable and what failed.
//!
//! 5. If files were appended, the sender sends one byte and the receiver removes its append
//!    markers.
//!
//! The ends alternate, so neither needs a second thread. The partial files are the only state:
//! after a [`CopyError`], call both functions again on a new stream. Received bytes are reused only
//! if their hash matches the source, so a changed source or a torn partial file is sent again in
//! full.

mod append;
mod conflicts;
mod destination;
mod fingerprint;
mod incoming_file;
#[cfg(test)]
mod malformed_input_tests;
mod partial;
mod protection;
mod protocol;
mod receive;
mod report;
mod send;
mod sync;
mod tree;
mod walk;

pub use destination::{Destination, ReceiveOptions};
pub use fingerprint::Fingerprint;
pub use partial::is_reserved_name;
pub use protection::ProtectedPeriod;
pub use receive::{receive_files, receive_files_with_callback};
pub use report::{CopyError, FileError, TransferProgress, TransferReport};
pub use send::{acknowledge_report, send_files};
pub use walk::Source;
