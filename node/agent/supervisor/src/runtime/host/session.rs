//! Runs a job process whose standard streams are connected to a client: an interactive job's
//! program, or a process spawned by the job.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::{File, OpenOptions};
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::{mem, thread};

use hansa_agent_system::launcher::{Command, LaunchError, Stdio, format_variable};
use hansa_agent_system::lock::LockExt;
use hansa_api::process::{AttachRequest, ProcessEvent, ProcessInput, SpawnRequest, WindowSize};
use hansa_model::frame::{self, FrameError};
use hansa_model::{ExitReason, FailureSource, OutputStream, ResourceUsage};
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{Winsize, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::unistd::Pid;

use super::command_line::JobCommandLine;
use crate::job::Job;
use crate::job_resources::JobResources;
use crate::resources::process_tracker::send_signal;

nix::ioctl_write_ptr_bad!(set_window_size, libc::TIOCSWINSZ, Winsize);

pub fn attach_session(job: Option<&Job>, client: UnixStream) -> Result<(), FrameError> {
    let AttachRequest { terminal } = frame::read_frame(&mut &client)?;
    let run_session = || {
        let (job, job_resources) = wait_for_job_resources(job)?;
        let payload =
            job.payload.as_ref().filter(|_| job.launch.assignment.spec.interactive.is_some());
        let payload = payload.ok_or_else(|| build_launch_failure("the job is not interactive"))?;
        if mem::replace(&mut job.state.lock_ignoring_poison().is_attached, true) {
            return Err(build_launch_failure("another client is attached to the job"));
        }
        let on_exit = |exit| job.update_state(|state| state.attached_exit = Some(exit));
        let run = || {
            let command_line = JobCommandLine::from_program(job, &job_resources, &payload.program)?;
            let term_variable = terminal.iter().map(|terminal| ("TERM", terminal.name.as_str()));
            let command = Command {
                environment: &extend_environment(&job_resources, term_variable),
                ..command_line.build_command(&job_resources)
            };
            let session = ProcessSession { job, job_resources: &job_resources, client: &client };
            let on_hangup = || job.update_state(|state| state.has_hung_up = true);
            session.run_process(
                command,
                terminal.as_ref().map(|terminal| terminal.window_size),
                on_exit,
                on_hangup,
            )
        };
        run().unwrap_or_else(|error| on_exit((error.into(), ResourceUsage::default())));
        drop(job_resources);
        job.wait_for_state(|_| None)
    };
    send_exit_reason(&client, run_session())
}

pub fn spawn_session(job: Option<&Job>, client: UnixStream) -> Result<(), FrameError> {
    let SpawnRequest { command, environment } = frame::read_frame(&mut &client)?;
    let run_session = || {
        let (job, job_resources) = wait_for_job_resources(job)?;
        let arguments: Vec<OsString> = command.iter().map(Into::into).collect();
        let added = environment.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let command = Command {
            environment: &extend_environment(&job_resources, added),
            ..job_resources.build_command(&arguments)
        };
        let mut exit_reason = build_launch_failure("the process did not start");
        let session = ProcessSession { job, job_resources: &job_resources, client: &client };
        session.run_process(command, None, |exit| exit_reason = exit.0, || {})?;
        Ok(exit_reason)
    };
    send_exit_reason(&client, run_session())
}

pub fn reject_session(client: UnixStream) -> Result<(), FrameError> {
    send_exit_reason(
        &client,
        Err(build_launch_failure("the job cannot start processes on this node")),
    )
}

fn send_exit_reason(
    client: &UnixStream,
    exit_reason: Result<ExitReason, ExitReason>,
) -> Result<(), FrameError> {
    let (Ok(exit_reason) | Err(exit_reason)) = exit_reason;
    frame::write_frame(client, &ProcessEvent::Ended(exit_reason))
}

fn build_launch_failure(cause: &str) -> ExitReason {
    ExitReason::LaunchFailed { cause: cause.into(), failure_source: FailureSource::Job }
}

/// Waits until the job's prologue has finished, and returns the job's resources.
fn wait_for_job_resources(job: Option<&Job>) -> Result<(&Job, Arc<JobResources>), ExitReason> {
    let not_running_error = || build_launch_failure("the job is not running on this node");
    let job = job.ok_or_else(not_running_error)?;
    let job_resources = job.wait_for_state(|state| state.job_resources.clone());
    Ok((
        job,
        job_resources.map_err(|exit_reason| {
            if exit_reason.is_not_started() { exit_reason } else { not_running_error() }
        })?,
    ))
}

/// Returns the job's environment with the variables in `added` added or replaced.
fn extend_environment<'a>(
    job_resources: &JobResources,
    added: impl Iterator<Item = (&'a str, &'a str)>,
) -> Vec<CString> {
    let get_name = |variable: &CString| {
        variable.as_bytes().split(|&byte| byte == b'=').next().map(<[u8]>::to_vec)
    };
    let added = added.filter_map(|(name, value)| format_variable(name, value));
    let all_variables = job_resources.environment.variables.iter().cloned().chain(added);
    let by_name: BTreeMap<_, _> = all_variables.map(|entry| (get_name(&entry), entry)).collect();
    by_name.into_values().collect()
}

/// The child's and the supervisor's ends of a process's standard streams.
struct StdioPipes {
    child_ends: [OwnedFd; 3],
    input: File,
    outputs: Vec<(OutputStream, File)>,
}

impl StdioPipes {
    /// Creates a terminal if `window` is set, and pipes otherwise. The child's ends are chowned to
    /// the user, because the process may reopen `/dev/stdout`.
    fn new(window: Option<WindowSize>, job_resources: &JobResources) -> io::Result<Self> {
        let stdio_pipes = window.map_or_else(Self::create_pipes, Self::create_terminal)?;
        stdio_pipes
            .child_ends
            .iter()
            .try_for_each(|end| fchown(end, Some(job_resources.account.uid), None))?;
        Ok(stdio_pipes)
    }

    fn create_pipes() -> io::Result<Self> {
        let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let to_file = |end: OwnedFd| File::from(end);
        Ok(Self {
            child_ends: [stdin.0.into(), stdout.1.into(), stderr.1.into()],
            input: to_file(stdin.1.into()),
            outputs: vec![
                (OutputStream::Stdout, to_file(stdout.0.into())),
                (OutputStream::Stderr, to_file(stderr.0.into())),
            ],
        })
    }

    fn create_terminal(window: WindowSize) -> io::Result<Self> {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        grantpt(&master)?;
        unlockpt(&master)?;
        let mut options = OpenOptions::new();
        let slave = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOCTTY)
            .open(ptsname_r(&master)?)?;
        let input = File::from(OwnedFd::from(master));
        resize_terminal(&input, window);
        Ok(Self {
            child_ends: [slave.try_clone()?.into(), slave.try_clone()?.into(), slave.into()],
            outputs: vec![(OutputStream::Stdout, input.try_clone()?)],
            input,
        })
    }
}

fn resize_terminal(terminal: &File, window: WindowSize) {
    let size = Winsize { ws_row: window.rows, ws_col: window.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the ioctl takes a pointer to a `Winsize`. On a pipe it returns an error.
    let _ = unsafe { set_window_size(terminal.as_raw_fd(), &size) };
}

struct ProcessSession<'a> {
    job: &'a Job,
    job_resources: &'a JobResources,
    client: &'a UnixStream,
}

impl ProcessSession<'_> {
    /// Returns once the process has exited and its output has reached EOF.
    fn run_process(
        &self,
        command: Command,
        window: Option<WindowSize>,
        on_exit: impl FnOnce((ExitReason, ResourceUsage)),
        on_hangup: impl Fn() + Sync,
    ) -> Result<(), LaunchError> {
        let StdioPipes { child_ends, input, outputs } = StdioPipes::new(window, self.job_resources)
            .map_err(|error| {
                LaunchError::from_node_error("cannot create the standard streams", error)
            })?;
        let streams = child_ends.each_ref().map(|end| Stdio::Open(end.as_fd()));
        let (has_terminal, deadline) = (window.is_some(), self.job.get_launch_deadline());
        let child = self.job_resources.spawn_process(&Command {
            streams,
            has_terminal,
            deadline,
            ..command
        })?;
        drop(child_ends);
        if self.job.state.lock_ignoring_poison().job_resources.is_none() {
            // The job ended while `child` was starting, so the job's final kill may have missed
            // `child`.
            self.job_resources.process_tracker.signal_processes(libc::SIGKILL as u8);
        }
        let (process_group, writer) = (Mutex::new(Some(child.pid)), Mutex::new(self.client));
        thread::scope(|scope| {
            scope.spawn(|| {
                forward_input(self.client, input, has_terminal, &process_group);
                if process_group.lock_ignoring_poison().is_some() {
                    on_hangup();
                }
            });
            let writer = &writer;
            let output_threads: Vec<_> = outputs
                .into_iter()
                .map(|(output_stream, output)| {
                    scope.spawn(move || forward_output(output_stream, output, writer))
                })
                .collect();
            while poll(&mut [PollFd::new(child.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
                .is_err()
            {}
            process_group.lock_ignoring_poison().take();
            on_exit(self.job_resources.reap_process(child));
            for output_thread in output_threads {
                _ = output_thread.join();
            }
            let _ = self.client.shutdown(Shutdown::Read);
        });
        Ok(())
    }
}

const EOF_RESEND_INTERVAL_MS: u16 = 1000;

/// Applies the client's frames until it disconnects. `process_group` holds the process group id
/// until the process exits.
fn forward_input(
    client: &UnixStream,
    input: File,
    has_terminal: bool,
    process_group: &Mutex<Option<Pid>>,
) {
    let (mut frames, mut input) = (BufReader::new(client), Some(input));
    let mut has_eof = false;
    loop {
        // A terminal signals EOF only through Ctrl-D. The character reaches one reader and is lost
        // if that reader changes the terminal mode, so Ctrl-D is resent.
        while let Some(input) = input.as_mut().filter(|_| has_eof && frames.buffer().is_empty()) {
            let _ = input.write_all(b"\x04");
            let client = &mut [PollFd::new(client.as_fd(), PollFlags::POLLIN)];
            if poll(client, EOF_RESEND_INTERVAL_MS) != Ok(0) {
                break;
            }
        }
        let Ok(message) = frame::read_frame(&mut frames) else { return };
        match (message, &mut input) {
            (ProcessInput::Signal(signal_number), _) => {
                process_group.lock_ignoring_poison().inspect(|process_group| {
                    send_signal(Pid::from_raw(-process_group.as_raw()), signal_number)
                });
            }
            (ProcessInput::Input(bytes), Some(input)) => _ = input.write_all(&bytes),
            (ProcessInput::Resize(window), Some(input)) => resize_terminal(input, window),
            (ProcessInput::EndOfInput, _) if has_terminal => has_eof = true,
            (ProcessInput::EndOfInput, _) => input = None,
            (_, None) => {}
        }
    }
}

/// Forwards `output` to `client`. Keeps reading after the client disconnects, so that the process
/// does not get SIGPIPE.
fn forward_output(output_stream: OutputStream, mut output: File, client: &Mutex<&UnixStream>) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = output.read(&mut buffer) {
        let _ = frame::write_frame(
            *client.lock_ignoring_poison(),
            &ProcessEvent::Output(output_stream, buffer[..count].to_vec().into()),
        );
    }
}
