//! A binary with only the PBS commands. It starts in half the time that `hansa` takes.

#[path = "../multicall.rs"]
mod multicall;

use std::process::ExitCode;

// Link the unwinder statically, so that each start loads one fewer shared library.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "+whole-archive")]
unsafe extern "C" {}

fn main() -> ExitCode {
    multicall::run_pbs_command().unwrap_or_else(|| {
        let names = hansa_pbs::COMMAND_NAMES.join(", ");
        eprintln!("hansa-pbs must be invoked through a symbolic link named one of: {names}");
        eprintln!("`hansa links DIR` creates these links.");
        ExitCode::from(2)
    })
}
