//! Follows the CA rotation of a peer.

use hansa_model::{Digest, RequestError, SiteName};

use super::apply_peer_consent;
use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::executor::Executor;
use crate::federation::Federation;
use crate::origin::Origin;
use crate::record::SiteCommand;
use crate::state::CaCommand;

/// Pins `certificate` for the peer `site` if it is a successor of the pinned certificate. The
/// caller must have verified a signature by the key of `certificate`.
pub(crate) fn follow_peer_rotation(
    context: &mut LeaderContext<'_>,
    origin: &mut Origin,
    executor: &mut Executor,
    federation: &mut Federation,
    site: &SiteName,
    certificate: Vec<u8>,
) -> Result<(), RequestError> {
    let pinned = &context.get_peer(site)?.info.ca_certificate;
    if *pinned == certificate {
        return Ok(());
    }
    if !context.environment.is_ca_successor(pinned, &certificate) {
        return Err(RejectionCause::PeerCaMismatch { site: site.clone() }.into());
    }
    let action = format!(
        "follow the CA rotation of peer {site} from {} to {}",
        Digest::from_content(pinned),
        Digest::from_content(&certificate)
    );
    let command = SiteCommand::Ca(CaCommand::FollowPeer { site: site.clone(), certificate });
    context.check_version(&command)?;
    context.log_site_command(command);
    context.log_server_audit_entry(action);
    // An endorsement that already named the new CA is valid again.
    apply_peer_consent(context, origin, executor, federation, site);
    // The site record lists the fingerprint of each paired site.
    context.mark_site_record_changed();
    Ok(())
}
