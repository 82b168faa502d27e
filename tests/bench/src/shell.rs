//! Runs a scheduler's commands in the environment that its setup exported.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::interrupt;

/// Maximum time to wait without progress.
pub const PROGRESS_TIMEOUT: Duration = Duration::from_secs(300);

/// The only caller variables passed to commands, because `sbatch` sends its whole environment with
/// each job.
const INHERITED_VARIABLES: [&str; 4] = ["PATH", "HOME", "USER", "LOGNAME"];

pub struct ShellEnvironment {
    pub dir: PathBuf,
    variables: BTreeMap<String, String>,
}

impl ShellEnvironment {
    pub fn new(dir: &Path) -> Self {
        let variables =
            env::vars().filter(|(name, _)| INHERITED_VARIABLES.contains(&name.as_str()));
        Self { dir: dir.to_owned(), variables: variables.collect() }
    }

    /// Runs the shell code `code` and replaces `variables` with the resulting environment.
    pub fn source_script(&mut self, code: &str) -> Result<()> {
        let listing =
            capture_stdout(self.build_command("sh")?.args(["-ec", &format!("{code}\nenv -0")]))?;
        let pairs = listing.split('\0').filter_map(|pair| pair.split_once('='));
        self.variables = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Ok(())
    }

    pub fn get_variable(&self, name: &str) -> Result<&str> {
        Ok(self.variables.get(name).with_context(|| format!("{name} is not set"))?)
    }

    /// Builds a command for `program`. PATH is searched when the command is built, so that the
    /// lookup is excluded from timed runs.
    pub fn build_command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let program = program.as_ref();
        let mut paths = env::split_paths(self.get_variable("PATH")?).map(|dir| dir.join(program));
        let path = paths.find(|path| path.is_file());
        let mut command = Command::new(
            path.with_context(|| format!("program {} is not on PATH", program.display()))?,
        );
        command.env_clear().envs(&self.variables).current_dir(&self.dir).stdin(Stdio::null());
        Ok(command)
    }

    /// Builds a command from `line`, split at whitespace. Arguments cannot contain whitespace.
    pub fn parse_command_line(&self, line: &str) -> Result<Command> {
        let mut arguments = line.split_whitespace();
        let mut command =
            self.build_command(arguments.next().context("the command line is empty")?)?;
        command.args(arguments);
        Ok(command)
    }

    /// Builds a command that runs the shell code `code` and discards its standard output.
    pub fn build_shell_command(&self, code: &str) -> Result<Command> {
        let mut command = self.build_command("sh")?;
        command.args(["-ec", code]).stdout(Stdio::null());
        Ok(command)
    }

    /// Writes an executable job script and returns its path.
    pub fn write_script(&self, name: &str, body: &str) -> Result<PathBuf> {
        let path = self.dir.join(name);
        fs::write(&path, format!("#!/bin/sh\n{body}\n"))?;
        fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
        Ok(path)
    }
}

/// Runs `command` and returns its standard output. Returns an error if it exits unsuccessfully.
pub fn capture_stdout(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let (program, error_message) = (command.get_program(), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{}: {}: {error_message}", program.display(), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Polls `predicate` about once per millisecond until it returns true or `PROGRESS_TIMEOUT`
/// elapses.
pub fn wait_until(description: &str, mut predicate: impl FnMut() -> Result<bool>) -> Result<()> {
    let start_time = Instant::now();
    while !predicate()? {
        interrupt::check_interrupted()?;
        ensure!(start_time.elapsed() < PROGRESS_TIMEOUT, "timed out waiting until {description}");
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// A child process with discarded output that is killed on drop.
pub struct BackgroundProcess(pub Child);

impl BackgroundProcess {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
