//! Starts this executable again as the supervisor or as a user helper.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// The first command-line argument that selects `hansa_agent::run_helper`.
pub const HELPER_SUBCOMMAND: &str = "agent-helper";
pub const SUPERVISOR_ROLE: &str = "supervisor";
pub const USER_HELPER_ROLE: &str = "user-helper";

/// Builds a command that re-executes the running binary as the helper `role` (see
/// `hansa_agent::run_helper`), even if its file has since been replaced.
pub fn build_helper_command(role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("hansa").args([HELPER_SUBCOMMAND, role]).env_clear().current_dir("/");
    command
}
