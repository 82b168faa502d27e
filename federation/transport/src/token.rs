//! Join tokens and invitations: a site's addresses, its CA fingerprint, and a secret that it
//! accepts.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hansa_model::{Digest, QueueSet, SiteName, codec, join_queue_names};
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

use crate::TokenError;

const PREFIX: &str = "hansa1-";
const CHECKSUM_BYTES: usize = 4;

/// Returns bytes from the kernel's random number generator.
pub fn generate_random_bytes<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    SystemRandom::new()
        .fill(&mut bytes)
        .expect("the kernel's random number generator is available");
    bytes
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret([u8; 20]);

impl Secret {
    pub fn generate_random() -> Self {
        Self(generate_random_bytes())
    }

    /// Returns the digest of the secret. The site stores only this digest.
    pub fn compute_digest(&self) -> Digest {
        Digest::from_content(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinTokenKind {
    Node,
    Peer,
    Replica,
}

impl fmt::Display for JoinTokenKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Node => "adding nodes",
            Self::Peer => "pairing sites",
            Self::Replica => "adding a replica",
        })
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinToken {
    pub kind: JoinTokenKind,
    pub site: SiteName,
    /// `host:port` of each replica.
    pub addresses: Vec<String>,
    /// Digest of the site's CA certificate, so that the secret is sent only to that site.
    pub ca_fingerprint: Digest,
    pub secret: Secret,
    /// The queues that an invitation offers. The text lists them after a colon, so that the
    /// joining operator can read them. Format version 1 cannot parse such a list.
    #[serde(skip)]
    pub queues: Option<QueueSet>,
}

impl JoinToken {
    /// Parses a token of kind `expected`. Whitespace is ignored anywhere, since mail programs may
    /// wrap the text.
    pub fn parse(text: &str, expected: JoinTokenKind) -> Result<Self, TokenError> {
        let text = text.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "");
        let text = text.strip_prefix(PREFIX).ok_or(TokenError::BadPrefix)?;
        let (text, suffix) = text.split_at(text.find(':').unwrap_or(text.len()));
        let bytes = URL_SAFE_NO_PAD.decode(text).map_err(|_| TokenError::BadChecksum)?;
        let mut token: Self = bytes
            .split_last_chunk()
            .filter(|(body, stored_checksum)| **stored_checksum == compute_checksum(body, suffix))
            .and_then(|(body, _)| codec::decode(body).ok())
            .ok_or(TokenError::BadChecksum)?;
        if let Some(list) = suffix.strip_prefix(':') {
            let queues: Result<_, _> = list.split_terminator(',').map(str::parse).collect();
            token.queues = Some(queues.map_err(|_| TokenError::BadChecksum)?);
        }
        if token.kind == expected {
            Ok(token)
        } else {
            Err(TokenError::WrongKind { found: token.kind, expected })
        }
    }

    pub fn to_text(&self) -> String {
        let mut bytes = codec::encode(self);
        let suffix = self.queues.as_ref().map(|set| format!(":{}", join_queue_names(set, ",")));
        let suffix = suffix.unwrap_or_default();
        bytes.extend(compute_checksum(&bytes, &suffix));
        format!("{PREFIX}{}{suffix}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

fn compute_checksum(bytes: &[u8], suffix: &str) -> [u8; CHECKSUM_BYTES] {
    let digest = Digest::from_content(&[bytes, suffix.as_bytes()].concat());
    std::array::from_fn(|index| digest.0[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_token() -> JoinToken {
        JoinToken {
            kind: JoinTokenKind::Peer,
            site: "brno".parse().unwrap(),
            addresses: vec!["brno.example.org:7463".into()],
            ca_fingerprint: Digest::from_content(b"authority"),
            secret: Secret([7; 20]),
            queues: Some(["grid", "medical"].map(|name| name.parse().unwrap()).into()),
        }
    }

    #[test]
    fn parse_ignores_whitespace_and_byte_order_mark() {
        let text = create_token().to_text();
        let wrapped = format!("\u{feff} {}\r\n\t{}\r\n", &text[..40], &text[40..]);
        assert!(JoinToken::parse(&wrapped, JoinTokenKind::Peer) == Ok(create_token()));
    }

    #[test]
    fn parse_detects_every_truncation_and_substitution() {
        let text = create_token().to_text();
        for index in PREFIX.len()..text.len() {
            let replacement = if &text[index..=index] == "A" { "B" } else { "A" };
            for corrupted in [
                text[..index].to_owned(),
                [&text[..index], replacement, &text[index + 1..]].concat(),
            ] {
                let error = JoinToken::parse(&corrupted, JoinTokenKind::Peer).err();
                assert_eq!(error, Some(TokenError::BadChecksum), "{corrupted}");
            }
        }
    }

    #[test]
    fn parse_reports_bad_prefix_and_wrong_kind() {
        assert_eq!(
            JoinToken::parse("secret", JoinTokenKind::Node).err(),
            Some(TokenError::BadPrefix)
        );
        let error = JoinToken::parse(&create_token().to_text(), JoinTokenKind::Node).err().unwrap();
        assert_eq!(
            error.to_string(),
            "this token is for pairing sites, and one for adding nodes is needed"
        );
    }
}
