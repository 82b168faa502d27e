//! `hansa`: the server, the agent, the native commands, the PBS commands and the demo.

mod command;
mod demo;
mod host;
mod input;
mod multicall;
mod operator;
mod output;
mod sim;
mod user;

use std::process::{self, ExitCode};
use std::{env, panic};

use clap::Parser;

fn main() -> ExitCode {
    // PBS commands and user helpers are started very frequently, so they are dispatched before any
    // other setup.
    if let Some(code) = multicall::run_pbs_command() {
        return code;
    }
    if env::args_os().nth(1).is_some_and(|argument| argument == hansa_agent::HELPER_SUBCOMMAND) {
        return hansa_agent::run_helper();
    }
    install_abort_panic_hook();
    command::HansaCli::parse().run_command().unwrap_or_else(|error| {
        output::print_notice(format!("hansa: {error:#}"));
        ExitCode::FAILURE
    })
}

/// Aborts the process on panic, because restarting from the log is safer than continuing with
/// partly updated job state. The profile cannot set `panic = "abort"`, because Luau errors unwind
/// through Rust frames.
fn install_abort_panic_hook() {
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        default_hook(info);
        process::abort();
    }));
}
