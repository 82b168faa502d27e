//! Lists and revokes join tokens.

use hansa_api::JoinTokenView;
use hansa_model::{Digest, NodeName};

use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::record::SiteCommand;

/// The number of hexadecimal digits of a secret's digest that identify the token to operators.
const ID_LENGTH: usize = 12;

pub(crate) fn format_join_token_id(secret: &Digest) -> String {
    secret.to_string().chars().take(ID_LENGTH).collect()
}

/// Lists the unexpired tokens, in order of expiry.
pub(crate) fn list_join_tokens(context: &LeaderContext<'_>) -> Vec<JoinTokenView> {
    let mut tokens = Vec::new();
    for (secret, (role, expires_at)) in &context.state.invitations {
        if *expires_at > context.now.wall {
            let id = format_join_token_id(secret);
            tokens.push(JoinTokenView { id, role: role.clone(), expires_at: *expires_at });
        }
    }
    tokens.sort_by_key(|token| token.expires_at);
    tokens
}

pub(crate) fn revoke_join_token(
    context: &mut LeaderContext<'_>,
    id: &str,
) -> Result<(), RejectionCause> {
    let mut secrets = context.state.invitations.keys().copied();
    let secret = secrets.find(|secret| format_join_token_id(secret).eq_ignore_ascii_case(id));
    let secret = secret.ok_or_else(|| RejectionCause::UnknownJoinToken { id: id.into() })?;
    context.log_site_command(SiteCommand::Redeem(secret));
    Ok(())
}

/// Revokes the token with which `node` joined, since its host may have kept a copy. Revokes every
/// token for nodes if that token is not recorded.
pub(crate) fn revoke_node_join_token(context: &mut LeaderContext<'_>, node: &NodeName) {
    let used_secret = context.state.nodes.get(node).and_then(|node| node.join_token);
    let mut revoked_secrets = Vec::new();
    for (secret, (role, _)) in &context.state.invitations {
        if role.get_node_scope().is_some() && used_secret.is_none_or(|used| used == *secret) {
            revoked_secrets.push(*secret);
        }
    }
    for secret in revoked_secrets {
        context.log_site_command(SiteCommand::Redeem(secret));
    }
}
