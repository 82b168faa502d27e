//! JSON types for the status of the site's CA.

use hansa_api::{CaMember, CaView};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Timestamp, to_text};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CaStatus {
    /// The digest of the CA certificate.
    pub fingerprint: String,
    /// The time of the last rotation. Null if there has been none.
    pub rotated_at: Option<Timestamp>,
    /// The members that have not confirmed this CA, and may still accept an earlier one.
    pub lagging: Vec<LaggingMember>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LaggingMember {
    /// `replica`, `node` or `peer`.
    pub kind: String,
    /// The replica's id, or the name of the node or peer.
    pub name: String,
    pub connected: bool,
    pub advice: String,
}

impl From<CaView> for CaStatus {
    fn from(view: CaView) -> Self {
        Self {
            fingerprint: to_text(view.fingerprint),
            rotated_at: view.rotated_at.map(Into::into),
            lagging: view.lagging_members.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<hansa_api::LaggingMember> for LaggingMember {
    fn from(lagging: hansa_api::LaggingMember) -> Self {
        let (kind, name, remedy) = match lagging.member {
            CaMember::Replica(id) => ("replica", to_text(id), "remove it and join it again"),
            CaMember::Node(node) => ("node", to_text(node), "upgrade its agent or join it again"),
            CaMember::Peer(site) => ("peer", to_text(site), "have it upgraded or pair again"),
        };
        let advice =
            format!("It follows when it connects. If it is running and does not, {remedy}.");
        Self { kind: kind.into(), name, connected: lagging.is_connected, advice }
    }
}
