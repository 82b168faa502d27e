//! Fuzzes join tokens and invitations, both as text and as the binary payload under the checksum.

#![no_main]

use hansa_model::codec;
use hansa_transport::{JoinToken, JoinTokenKind};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = JoinToken::parse(&String::from_utf8_lossy(bytes), JoinTokenKind::Peer);
    if let Ok(token) = codec::decode::<JoinToken>(bytes) {
        let text = token.to_text();
        assert!(JoinToken::parse(&text, token.kind).is_ok_and(|parsed| parsed == token));
        assert!(JoinToken::parse(&text[..text.len() - bytes.len() % 8 - 1], token.kind).is_err());
    }
});
