//! The PBS commands: thin front ends to the client library, with OpenPBS's output formats and exit
//! codes.

mod alter;
mod attribute_writer;
mod attributes;
mod clock;
mod error;
mod job_control;
mod operands;
mod pbsdsh;
mod pbsnodes;
mod qselect;
mod qstat;
mod qsub;
mod reservations;
mod scratch;
mod session;
mod table;
mod tracejob;

use std::ffi::OsString;
use std::process::ExitCode;

use error::CommandError;
use nix::sys::signal::{SigHandler, Signal, signal};
use session::CommandSession;

/// Toil looks for `PBSPro` in this string and otherwise uses Torque's syntax.
const PBS_VERSION: &str =
    concat!("23.06.06 (PBSPro dialect, Hansa ", env!("CARGO_PKG_VERSION"), ")");

struct PbsCommand {
    name: &'static str,
    run: fn(&mut CommandSession, &[String]) -> Result<(), CommandError>,
    usage: &'static str,
}

const fn define_command(
    name: &'static str,
    run: fn(&mut CommandSession, &[String]) -> Result<(), CommandError>,
    usage: &'static str,
) -> PbsCommand {
    PbsCommand { name, run, usage }
}

const COMMAND_TABLE: [PbsCommand; 19] = [
    define_command("qsub", qsub::run_qsub, qsub::USAGE),
    define_command("qstat", qstat::run_qstat, qstat::USAGE),
    define_command("qdel", job_control::run_qdel, "[-W force] job_id..."),
    define_command("qhold", job_control::run_qhold, "[-h hold_list] job_id..."),
    define_command("qrls", job_control::run_qrls, "[-h hold_list] job_id..."),
    define_command("qsig", job_control::run_qsig, "[-s signal] job_id..."),
    define_command("qrerun", job_control::run_qrerun, "job_id..."),
    define_command("qalter", alter::run_qalter, alter::QALTER_USAGE),
    define_command("qmove", alter::run_qmove, "queue job_id..."),
    define_command("qextend", alter::run_qextend, "job_id additional_walltime"),
    define_command("qselect", qselect::run_qselect, qselect::USAGE),
    define_command("pbsnodes", pbsnodes::run_pbsnodes, pbsnodes::USAGE),
    define_command("tracejob", tracejob::run_tracejob, "[-n days] [-v] job_id..."),
    define_command("pbsdsh", pbsdsh::run_pbsdsh, pbsdsh::PBSDSH_USAGE),
    define_command("pbs_tmrsh", pbsdsh::run_pbs_tmrsh, "host [-l user] [-n] program [argument...]"),
    define_command("pbs_rsub", reservations::run_pbs_rsub, reservations::SUBMIT_USAGE),
    define_command("pbs_rstat", reservations::run_pbs_rstat, "[-B | -f | -S] [reservation_id...]"),
    define_command("pbs_rdel", reservations::run_pbs_rdel, "reservation_id..."),
    define_command("clean_scratch", scratch::run_clean_scratch, ""),
];

/// The command names that [`main`] accepts.
pub const COMMAND_NAMES: &[&str] = &{
    let mut names = [""; COMMAND_TABLE.len()];
    let mut index = 0;
    while index < COMMAND_TABLE.len() {
        names[index] = COMMAND_TABLE[index].name;
        index += 1;
    }
    names
};

/// Returns each command's name and usage synopsis.
pub fn iter_command_usages() -> impl Iterator<Item = (&'static str, &'static str)> {
    COMMAND_TABLE.iter().map(|command| (command.name, command.usage))
}

/// Runs the command `name` with `arguments`, which exclude the command name.
pub fn main(name: &str, arguments: Vec<OsString>) -> ExitCode {
    let Some(command) = COMMAND_TABLE.iter().find(|command| command.name == name) else {
        eprintln!("{name}: unknown command; expected one of {}", COMMAND_NAMES.join(", "));
        return ExitCode::from(127);
    };
    // SAFETY: `SigDfl` installs no handler function. With it, `qstat | head` exits without an error
    // message.
    _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) };
    let mut session = CommandSession::new(command.name, command.usage);
    let args: Result<Vec<_>, _> = arguments.into_iter().map(OsString::into_string).collect();
    let result = match args.as_deref() {
        Ok([argument]) if argument == "--version" => {
            session.print_line(format_args!("pbs_version = {PBS_VERSION}"))
        }
        Ok([argument]) if argument == "--help" && name == "qsub" => {
            let resource_help = hansa_directives::QSUB_HELP;
            session.print_line(format_args!("usage: {name} {}\n\n{resource_help}", command.usage))
        }
        Ok([argument]) if argument == "--help" => {
            session.print_line(format_args!("usage: {name} {}", command.usage))
        }
        Ok(args) => (command.run)(&mut session, args),
        Err(argument) => {
            Err(CommandError::from_usage_message(format!("{argument:?} is not UTF-8")))
        }
    };
    session.into_exit_code(result)
}
