//! Golden tests for the released formats of all public types that a server stores or sends.

use hansa_api::process::{AttachRequest, ProcessEvent, ProcessInput, SpawnRequest};
use hansa_api::{AgentStream, AgentToServerMessage, AuditEntry, Request, RpcResult, StreamResult};
use hansa_connection::wire::{
    AgentEnvelope, AgentStreamHeader, Hello, JoinResponse, LeaderSessionId,
};
use hansa_golden::check_format;
use hansa_model::{JobStatus, Payload};
use hansa_protocol::{PeerMessage, SiteRecord};
use hansa_replica::{LogEntry, Membership, RaftMessage, RaftMetadata, StoredSnapshot};
use hansa_site::{AccountingRecord, LogRecord, PeerStream};
use hansa_transport::JoinToken;

use crate::connections::{ReplicaGrant, ReplicaStreamHeader};

#[test]
fn stored_type_formats_match_golden_files() {
    check_format::<(RaftMetadata, u64)>("store-ledger");
    check_format::<LogEntry>("store-log-entry");
    check_format::<StoredSnapshot>("store-snapshot");
    check_format::<Payload>("store-payload");
    check_format::<JobStatus>("store-job");
    check_format::<AccountingRecord>("store-attempt");
    check_format::<AuditEntry>("store-audit");
    check_format::<Vec<LogRecord>>("log-records");
    check_format::<Membership>("log-membership");
}

#[test]
fn command_message_formats_match_golden_files() {
    check_format::<Request>("command-call");
    check_format::<RpcResult>("command-answer");
    check_format::<AttachRequest>("process-attach");
    check_format::<SpawnRequest>("process-spawn");
    check_format::<ProcessInput>("process-input");
    check_format::<ProcessEvent>("process-output");
    check_format::<StreamResult>("stream-answer");
}

#[test]
fn handshake_formats_match_golden_files() {
    check_format::<JoinToken>("join-token");
    check_format::<Hello>("hello");
    check_format::<Result<LeaderSessionId, String>>("welcome-peer");
    check_format::<JoinResponse<Vec<u8>>>("admission-node");
    check_format::<JoinResponse<Vec<String>>>("admission-peer");
    check_format::<JoinResponse<ReplicaGrant>>("admission-replica");
}

#[test]
fn connection_message_formats_match_golden_files() {
    check_format::<AgentEnvelope>("to-agent");
    check_format::<AgentToServerMessage>("from-agent");
    check_format::<AgentStream>("stream-to-agent");
    check_format::<AgentStreamHeader>("stream-from-agent");
    check_format::<PeerMessage>("peer-message");
    check_format::<PeerStream>("peer-stream");
    check_format::<SiteRecord>("site-record");
    check_format::<RaftMessage>("replica-message");
    check_format::<ReplicaStreamHeader>("replica-stream");
}
