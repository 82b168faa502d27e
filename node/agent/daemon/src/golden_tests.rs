//! Golden-file tests for the formats of stored state, supervisor messages and guest messages.

use std::collections::BTreeMap;

use hansa_api::Launch;
use hansa_golden::check_format;
use hansa_model::{AttemptResult, LaunchId};
use hansa_supervisor::guest_protocol::{GuestStreamKind, GuestToHostMessage, HostToGuestMessage};
use hansa_supervisor::protocol::{
    AgentToSupervisorMessage, SupervisorRequest, SupervisorState, SupervisorToAgentMessage,
};

#[test]
fn stored_type_formats_match_golden_files() {
    check_format::<BTreeMap<LaunchId, AttemptResult>>("agent-exits");
    check_format::<(Launch, bool)>("agent-undelivered");
}

#[test]
fn supervisor_message_formats_match_golden_files() {
    check_format::<SupervisorRequest>("supervisor-opening");
    check_format::<SupervisorState>("supervisor-survey");
    check_format::<AgentToSupervisorMessage>("to-supervisor");
    check_format::<SupervisorToAgentMessage>("from-supervisor");
}

#[test]
fn guest_message_formats_match_golden_files() {
    check_format::<GuestStreamKind>("guest-stream");
    check_format::<HostToGuestMessage>("to-guest");
    check_format::<GuestToHostMessage>("from-guest");
}
