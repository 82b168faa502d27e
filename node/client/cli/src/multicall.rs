//! Dispatches to `qsub`, `qstat` and the other PBS commands by `argv[0]`.

use std::env;
use std::path::Path;
use std::process::ExitCode;

/// Runs the PBS command named by `argv[0]`. Returns `None` if `argv[0]` is not a PBS command name.
pub fn run_pbs_command() -> Option<ExitCode> {
    let mut arguments = env::args_os();
    let program = arguments.next()?;
    let name = Path::new(&program).file_name()?.to_str()?;
    hansa_pbs::COMMAND_NAMES.contains(&name).then(|| hansa_pbs::main(name, arguments.collect()))
}
