//! Resolves the site names in a job's `-l site=` list.

use hansa_model::{RequestError, SiteSelection};

use super::GridView;
use crate::context::LeaderContext;

/// Expands the short names in `selection`, and rejects a site that this site has no record of.
pub(super) fn resolve_site_selection(
    context: &LeaderContext<'_>,
    grid: GridView<'_>,
    selection: &mut SiteSelection,
) -> Result<(), RequestError> {
    for name in std::mem::take(&mut selection.names) {
        let site = context.resolve_site_name(&name);
        if !context.is_local_site(site)
            && !context.state.peers.contains_key(site)
            && grid.federation.get_site_record(site).is_none()
        {
            let cause = format!("unknown site {site}; `hansa sites` lists the sites");
            return Err(RequestError::from_invalid_value("Resource_List.site", cause));
        }
        selection.names.insert(site.clone());
    }
    Ok(())
}
