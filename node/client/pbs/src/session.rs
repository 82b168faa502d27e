//! The state of one command invocation: its client, its output buffer and its exit code.

use std::fmt::Display;
use std::io::{self, BufWriter, Stdout, Write};
use std::process::ExitCode;

use hansa_client::Client;

use crate::CommandError;

pub struct CommandSession {
    name: &'static str,
    usage: &'static str,
    pub client: Client,
    pub writer: BufWriter<Stdout>,
    pub exit_code: u8,
}

impl CommandSession {
    pub fn new(name: &'static str, usage: &'static str) -> Self {
        let writer = BufWriter::with_capacity(64 << 10, io::stdout());
        Self { name, usage, client: Client::from_environment(), writer, exit_code: 0 }
    }

    /// Writes one line to standard output.
    pub fn print_line(&mut self, line: impl Display) -> Result<(), CommandError> {
        Ok(writeln!(self.writer, "{line}")?)
    }

    /// Writes one line to standard error, in a single write.
    pub fn print_warning(&self, text: impl Display) {
        _ = io::stderr().write_all(format!("{}: {text}\n", self.name).as_bytes());
    }

    /// Prints `error` without stopping the command. The last reported error sets the exit code.
    pub fn report_error(&mut self, error: impl Into<CommandError>) {
        let error = error.into();
        match &error {
            CommandError::Usage(text) => {
                self.print_warning(format_args!("{text}\nusage: {} {}", self.name, self.usage))
            }
            error => self.print_warning(error),
        }
        let is_qstat_unreachable = error.is_unreachable() && self.name == "qstat";
        self.exit_code = if is_qstat_unreachable { 255 } else { error.get_exit_code() };
    }

    pub fn into_exit_code(mut self, result: Result<(), CommandError>) -> ExitCode {
        let flushed = self.writer.flush();
        if let Err(error) = result.and(flushed.map_err(CommandError::from)) {
            self.report_error(error);
        }
        ExitCode::from(self.exit_code)
    }
}
