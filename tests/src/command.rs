//! Runs commands with captured output, limited to [`WAIT_TIMEOUT`](crate::WAIT_TIMEOUT).

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::wait::poll_until_ok;

/// Returns the path in `HANSA_BIN` if it is set, otherwise the binary that Cargo built for the test
/// targets of the `hansa` package.
pub fn get_binary_path() -> PathBuf {
    let path = ["HANSA_BIN", "CARGO_BIN_EXE_hansa"].into_iter().find_map(std::env::var_os);
    let path = PathBuf::from(path.expect("run this test through Cargo, or set HANSA_BIN"));
    path.canonicalize().unwrap_or_else(|error| panic!("cannot use {}: {error}", path.display()))
}

/// Builds a `hansa` command that cannot reach a server: `HANSA_SOCKET` is a nonexistent path.
pub fn build_hansa_command(args: &[&str]) -> TestCommand {
    TestCommand::new(get_binary_path()).args(args).env("HANSA_SOCKET", "/nonexistent/hansa.sock")
}

#[must_use]
pub struct TestCommand {
    command: Command,
    stdin: Vec<u8>,
}

impl TestCommand {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { command: Command::new(program), stdin: Vec::new() }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args(&[arg])
    }

    pub fn args(mut self, args: &[impl AsRef<OsStr>]) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn current_dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.command.current_dir(directory);
        self
    }

    pub fn stdin(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.stdin = bytes.as_ref().to_vec();
        self
    }

    /// Returns the inner `Command`, for tests that attach their own pipes or terminal.
    pub fn into_command(self) -> Command {
        self.command
    }

    #[track_caller]
    pub fn spawn(mut self) -> BackgroundCommand {
        let mut stdin = tempfile::tempfile().expect("failed to create the stdin file");
        stdin
            .write_all(&self.stdin)
            .and_then(|()| stdin.rewind())
            .expect("failed to write the stdin file");
        let [stdout, stderr] =
            [(); 2].map(|()| NamedTempFile::new().expect("failed to create an output file"));
        let open_for_append =
            |file| File::options().append(true).open(file).expect("failed to open the output file");
        self.command.stdin(stdin).stdout(open_for_append(&stdout)).stderr(open_for_append(&stderr));
        let arguments = [self.command.get_program()].into_iter().chain(self.command.get_args());
        let command_line = arguments.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        let child = self.command.spawn().unwrap_or_else(|error| panic!("{command_line}: {error}"));
        BackgroundCommand { child, command_line, stdout, stderr }
    }

    #[track_caller]
    pub fn capture_output(self) -> CommandOutput {
        self.spawn().wait_for_output()
    }

    /// Runs the command, asserts exit code 0 and returns its standard output.
    #[track_caller]
    pub fn expect_success(self) -> String {
        self.capture_output().expect_success()
    }

    /// Runs the command, asserts that the exit code is not 0 and returns its standard error.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        let output = self.capture_output();
        assert_ne!(output.code, Some(0), "expected the command to fail: {output:#?}");
        output.stderr
    }

    #[track_caller]
    pub fn parse_json_output<T: DeserializeOwned>(self) -> T {
        let text = self.expect_success();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in {text}"))
    }
}

/// A command that runs in the background. The process is killed on drop.
pub struct BackgroundCommand {
    child: Child,
    command_line: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl BackgroundCommand {
    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the standard output written so far.
    pub fn read_stdout(&self) -> String {
        read_text(self.stdout.path())
    }

    pub fn read_stderr(&self) -> String {
        read_text(self.stderr.path())
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().expect("failed to poll the child process").is_some()
    }

    #[track_caller]
    pub fn wait_for_output(mut self) -> CommandOutput {
        let status = poll_until_ok(|| {
            self.child.try_wait().expect("failed to poll the child process").ok_or(())
        });
        let code = status.ok().and_then(|status| status.code());
        let (command_line, stdout, stderr) =
            (self.command_line.clone(), self.read_stdout(), self.read_stderr());
        let output = CommandOutput { command_line, code, stdout, stderr };
        assert!(status.is_ok(), "timed out waiting for the command to exit: {output:#?}");
        output
    }
}

impl Drop for BackgroundCommand {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[derive(Clone, Debug)]
pub struct CommandOutput {
    pub command_line: String,
    /// The exit code, or `None` if the process was terminated by a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }
}

/// Reads `path` as lossy UTF-8. Returns an empty string if the file is missing or unreadable.
pub(crate) fn read_text(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}
