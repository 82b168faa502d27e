//! Checks that no process receives data that its format version cannot represent.

use hansa_model::{Version, codec};
use serde::Serialize;

use super::{CheckResult, Guarantee};
use crate::server::SimulatedServer;

const GUARANTEE: Guarantee = Guarantee::FormatVersions;

pub(crate) fn check_message(
    message: &impl Serialize,
    receiver: &str,
    version: Version,
) -> CheckResult {
    let result = codec::check_version(message, version);
    require!(result.is_ok(), "{receiver} cannot read a message: {result:?}");
    Ok(())
}

pub(crate) fn check_site_version(server: &SimulatedServer) -> CheckResult {
    let written = server.replica.as_ref().map(|replica| replica.get_site().get_version());
    require!(
        written <= Some(server.version),
        "{} has version {}, and its site writes {written:?}",
        server.name,
        server.version
    );
    Ok(())
}
