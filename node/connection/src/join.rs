//! Redeems a join token at the issuing site, as a node, a peer or a new replica.

use std::time::Duration;

use hansa_model::SiteName;
use hansa_transport::{ConnectionError, Endpoint, ExpectedPeer, JoinToken};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::wire::{Hello, JoinRequest, JoinResponse};

/// Time limit for a join, long enough for a server to start or to complete an election.
const JOIN_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_DELAY: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error("site {site} rejected the join token: {reason}")]
    Rejected { site: SiteName, reason: String },
    #[error("cannot join site {site} at {addresses} (UDP): {cause}")]
    Unreachable { site: SiteName, addresses: String, cause: String },
}

/// Returns the leader's grant and the site's CA certificate.
pub async fn redeem_token<Grant: DeserializeOwned>(
    endpoint: &Endpoint,
    token: &JoinToken,
    request: JoinRequest,
) -> Result<(Grant, Vec<u8>), JoinError> {
    let hello = Hello::Join { secret: token.secret, request };
    let mut cause = ConnectionError::TimedOut.to_string();
    let attempts = async {
        let mut addresses = token.addresses.clone();
        loop {
            match send_join_request(endpoint, token, &addresses, &hello).await {
                Ok((JoinResponse::Granted(grant), ca_certificate)) => {
                    return Ok((grant, ca_certificate));
                }
                Ok((JoinResponse::Redirect(Some(leader)), _)) if addresses != [leader.as_str()] => {
                    addresses = vec![leader];
                    continue;
                }
                Ok((JoinResponse::Redirect(_), _)) => cause = "the site has no leader".into(),
                Err(ConnectionError::Rejected(reason)) => {
                    return Err(JoinError::Rejected { site: token.site.clone(), reason });
                }
                Err(error @ (ConnectionError::TimedOut | ConnectionError::Closed(_))) => {
                    cause = error.to_string();
                }
                Err(error @ ConnectionError::WrongSite) => {
                    let cause = format!(
                        "{error}. If the site has rotated its CA since it issued the token, request a new token"
                    );
                    return Err(build_unreachable_error(token, cause));
                }
                Err(permanent_error) => {
                    return Err(build_unreachable_error(token, permanent_error.to_string()));
                }
            }
            addresses.clone_from(&token.addresses);
            sleep(RETRY_DELAY).await;
        }
    };
    timeout(JOIN_TIMEOUT, attempts)
        .await
        .unwrap_or_else(|_| Err(build_unreachable_error(token, cause)))
}

/// Sends `hello` only to the first replica that responds, because a token may be single-use.
async fn send_join_request<Grant: DeserializeOwned>(
    endpoint: &Endpoint,
    token: &JoinToken,
    addresses: &[String],
    hello: &Hello,
) -> Result<(JoinResponse<Grant>, Vec<u8>), ConnectionError> {
    let (_, handshake) = endpoint
        .start_handshake_with_any(addresses, ExpectedPeer::Site(token.ca_fingerprint))
        .await?;
    let ca_certificate = handshake.server.ca_certificate.clone();
    let (response, _, _) = handshake.send_hello::<_, (), ()>(hello).await?;
    Ok((response, ca_certificate))
}

fn build_unreachable_error(token: &JoinToken, cause: String) -> JoinError {
    JoinError::Unreachable {
        site: token.site.clone(),
        addresses: token.addresses.join(", "),
        cause,
    }
}
