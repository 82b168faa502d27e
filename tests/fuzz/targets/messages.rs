//! Fuzzes frames and every inter-process message type. The first input byte selects the type.

#![no_main]

use std::fmt::Debug;

use hansa_api::process::{AttachRequest, ProcessEvent, ProcessInput, SpawnRequest};
use hansa_api::{
    AgentStream, AgentToServerMessage, Request, RpcResult, ServerToAgentMessage, StreamResult,
};
use hansa_model::{JobSpec, Payload, ResourceRequest, codec, frame};
use hansa_protocol::{PeerMessage, SiteRecord};
use serde::Serialize;
use serde::de::DeserializeOwned;

const DECODERS: [fn(&[u8]); 15] = [
    |mut bytes| drop(frame::read_frame::<Request>(&mut bytes)),
    |bytes| drop(assert_round_trip::<Request>(bytes)),
    |bytes| drop(assert_round_trip::<RpcResult>(bytes)),
    |bytes| drop(assert_round_trip::<ServerToAgentMessage>(bytes)),
    |bytes| drop(assert_round_trip::<AgentToServerMessage>(bytes)),
    |bytes| drop(assert_round_trip::<PeerMessage>(bytes)),
    |bytes| drop(assert_round_trip::<SiteRecord>(bytes)),
    |bytes| {
        drop((assert_round_trip::<AgentStream>(bytes), assert_round_trip::<StreamResult>(bytes)))
    },
    |bytes| {
        drop((assert_round_trip::<AttachRequest>(bytes), assert_round_trip::<SpawnRequest>(bytes)))
    },
    |bytes| drop(assert_round_trip::<ProcessInput>(bytes)),
    |bytes| drop(assert_round_trip::<ProcessEvent>(bytes)),
    |bytes| drop(assert_round_trip::<JobSpec>(bytes).map(|spec| spec.validate_options())),
    |bytes| drop(assert_round_trip::<Payload>(bytes).map(|payload| payload.validate_payload())),
    |bytes| {
        drop(assert_round_trip::<ResourceRequest>(bytes).map(|request| {
            (request.validate_request(), request.format_select(), request.sum_mem())
        }))
    },
    |bytes| drop(bytes.first_chunk().map(|header| frame::parse_handshake(*header))),
];

/// Decodes `bytes`, and asserts that the message can be formatted for logs and survives an encode
/// and decode round trip.
fn assert_round_trip<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> Option<T> {
    let message: T = codec::decode(bytes).ok()?;
    let decoded: T =
        codec::decode(&codec::encode(&message)).expect("an encoded message must decode");
    assert_eq!(format!("{message:?}"), format!("{decoded:?}"));
    Some(message)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((selector, bytes)) = input.split_first() {
        DECODERS[usize::from(*selector) % DECODERS.len()](bytes);
    }
});
