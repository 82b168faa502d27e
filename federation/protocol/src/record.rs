//! The record in which a site describes itself to the grid.

use std::collections::BTreeMap;

use hansa_model::{Digest, DurationMs, Epoch, FileAccess, Filesystem, QueueName, SiteName, codec};
use hansa_scheduler::QueueCapacity;
use serde::{Deserialize, Serialize};

/// A site's description, written and signed only by that site.
///
/// Sites of every version relay and decode its bytes, so no field may be added. Version 2 and later
/// ignore trailing bytes, where extensions can be appended once no peer runs version 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteRecord {
    pub name: SiteName,
    pub version: RecordVersion,
    /// The site's CA certificate.
    #[serde(with = "serde_bytes")]
    pub ca_certificate: Vec<u8>,
    pub software: String,
    pub addresses: Vec<String>,
    pub queues: BTreeMap<QueueName, QueueMembership>,
    pub filesystems: Vec<Filesystem>,
    /// The sites that the operator paired with, each with the digest of its CA certificate.
    pub endorsed_sites: BTreeMap<SiteName, Digest>,
    /// Directly connected sites, to which other sites need not forward this record.
    pub connections: BTreeMap<SiteName, LinkStats>,
    pub load: SiteLoad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RecordVersion {
    pub epoch: Epoch,
    /// Incremented for each new leader, since each leader resets `sequence`.
    pub leader_generation: u64,
    pub sequence: u64,
}

/// A site's membership in a global queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueMembership {
    /// Whether the site has stopped accepting remote jobs in this queue.
    pub is_draining: bool,
    pub capacity: QueueCapacity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteLoad {
    pub node_count: u32,
    pub ncpus: u64,
    pub used_cpus: u64,
    pub pending_count: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkStats {
    /// Round-trip time, rounded so that jitter does not change the record.
    pub round_trip: Option<DurationMs>,
    /// Number of attempts of the other site's jobs running at this site.
    pub inbound_attempts: u64,
}

/// A record's signed bytes, which any site can relay unchanged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SignedRecord {
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub signature: Vec<u8>,
}

impl SiteRecord {
    pub fn to_signed_record(&self, sign: impl FnOnce(&[u8]) -> Vec<u8>) -> SignedRecord {
        let bytes = codec::encode(self);
        SignedRecord { signature: sign(&bytes), bytes }
    }

    /// Returns the site's capacity for remote jobs in `queue`, or `None` if it accepts none.
    pub fn get_queue_capacity(&self, queue: &QueueName) -> Option<&QueueCapacity> {
        self.queues
            .get(queue)
            .filter(|membership| !membership.is_draining)
            .map(|membership| &membership.capacity)
    }

    /// Whether the site can access the files of a job with `file_access`.
    pub fn can_access_files(&self, file_access: &FileAccess) -> bool {
        match file_access {
            FileAccess::Any => true,
            FileAccess::SharedFilesystems(required) => {
                required.iter().all(|filesystem| self.filesystems.contains(filesystem))
            }
            FileAccess::OriginOnly => false,
        }
    }
}
