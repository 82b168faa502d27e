//! Bearer tokens for the HTTP API. Each authenticates as the caller who requested it, until it
//! expires.

use hansa_api::{TokenRequest, TokenView};
use hansa_model::{Caller, Digest, DurationMs, Intermediary, RequestError, Role, TokenNumber};

use crate::context::LeaderContext;
use crate::error::RejectionCause;
use crate::record::SiteCommand;

const MAX_TOKENS_PER_USER: usize = 256;
const MAX_TOKEN_LIFETIME: DurationMs = DurationMs::from_secs(366 * 86_400);
const MAX_LABEL_BYTES: usize = 128;

pub(crate) fn issue_token(
    context: &mut LeaderContext<'_>,
    caller: &Caller,
    request: TokenRequest,
) -> Result<TokenView, RequestError> {
    context.check_not_pool_account(&caller.name)?;
    let TokenRequest { secret_digest, label, valid_for, is_one_time, replaces } = request;
    let holder = Caller {
        principal: caller.principal.clone(),
        ..Caller::new(caller.name.clone(), caller.groups.clone())
    };
    if let Some(token) = context.state.tokens.get(&secret_digest) {
        let is_retry = token.holder == holder;
        return is_retry.then(|| token.clone()).ok_or(RejectionCause::TokenSecretInUse.into());
    }
    if valid_for > MAX_TOKEN_LIFETIME {
        return Err(RequestError::from_exceeded_limit("the token lifetime", "a year"));
    }
    if label.len() > MAX_LABEL_BYTES || label.contains(char::is_control) {
        return Err(RequestError::from_invalid_value(
            "label",
            format!("use one line of up to {MAX_LABEL_BYTES} bytes"),
        ));
    }
    if iter_visible_tokens(context, caller, Role::User).count() >= MAX_TOKENS_PER_USER {
        return Err(RejectionCause::TooManyTokens { limit: MAX_TOKENS_PER_USER }.into());
    }
    let node = match &caller.source.intermediary {
        Some(Intermediary::Node(node)) => Some(node.clone()),
        _ => None,
    };
    let (id, expires_at) = (context.state.next_token, context.now.wall + valid_for);
    let token = TokenView { id, holder, label, expires_at, is_one_time, node };
    context.check_version(&token)?;
    if let Some(sign_in_digest) = replaces {
        if !iter_visible_tokens(context, caller, Role::User)
            .any(|(digest, token)| *digest == sign_in_digest && token.is_one_time)
        {
            return Err(RequestError::Unauthorized(
                "the sign-in link has expired or has been used".into(),
            ));
        }
        context.log_site_command(SiteCommand::Revoke(sign_in_digest));
    }
    context.log_site_command(SiteCommand::Token(secret_digest, token.clone()));
    Ok(token)
}

/// Iterates over the unexpired tokens that `caller` may list and revoke with `role`.
pub(crate) fn iter_visible_tokens<'a>(
    context: &'a LeaderContext<'_>,
    caller: &Caller,
    role: Role,
) -> impl Iterator<Item = (&'a Digest, &'a TokenView)> {
    context.state.tokens.iter().filter(move |(_, token)| {
        token.expires_at > context.now.wall
            && (role == Role::Operator || token.holder.name == caller.name)
    })
}

pub(crate) fn revoke_token(
    context: &mut LeaderContext<'_>,
    caller: &Caller,
    role: Role,
    id: TokenNumber,
) -> Result<(), RequestError> {
    let found = iter_visible_tokens(context, caller, role).find(|(_, token)| token.id == id);
    let found = found.map(|(secret, token)| (*secret, token.holder.name.clone()));
    let (secret, holder) = found.ok_or(RejectionCause::UnknownToken { id })?;
    context.log_site_command(SiteCommand::Revoke(secret));
    if holder != caller.name {
        context.log_audit_entry(caller, format!("revoke token {id} of {holder}"));
    }
    Ok(())
}
