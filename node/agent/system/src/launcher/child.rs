//! The code that the child runs between clone and exec.
//!
//! The child shares memory with a multithreaded process, so it must not allocate, lock or unwind.
//! The child's inputs are prepared beforehand in [`ExecParameters`], where it also records any
//! failure.

use std::convert::Infallible;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, mem, ptr};

use hansa_model::FailureSource;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl, open};
use nix::sys::prctl;
use nix::sys::resource::setrlimit;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, Pid, access, chdir, getpid, getppid, setsid, write};

use super::command::{Command, LaunchError, Stdio};
use crate::clock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ExecStep {
    Session,
    Cgroup,
    Limits,
    Credentials,
    Stream(usize),
    Directory,
    Interpreter,
    Script,
    Exec,
}

enum StdioTarget {
    Open(RawFd),
    Path(CString, OFlag),
}

pub(super) struct ExecParameters<'a> {
    command: &'a Command<'a>,
    parent_pid: Pid,
    programs: Vec<CString>,
    interpreter: Option<CString>,
    script: Option<CString>,
    directories: Vec<CString>,
    streams: [StdioTarget; 3],
    /// Owns the strings that `argv` points to.
    _arguments: Vec<CString>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    step: ExecStep,
    errno: Option<Errno>,
}

fn to_c_string(text: impl AsRef<OsStr>) -> Result<CString, LaunchError> {
    let format_cause = || format!("{:?} contains a NUL byte", text.as_ref());
    CString::new(text.as_ref().as_bytes())
        .map_err(|_| LaunchError { cause: format_cause(), failure_source: FailureSource::Job })
}

fn to_c_strings<T: AsRef<OsStr>>(
    texts: impl IntoIterator<Item = T>,
) -> Result<Vec<CString>, LaunchError> {
    texts.into_iter().map(to_c_string).collect()
}

fn to_pointer_array(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

impl StdioTarget {
    fn new(stream: Stdio) -> Result<Self, LaunchError> {
        // Without O_NONBLOCK, opening a FIFO with no reader would block the launch.
        let output = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_APPEND | OFlag::O_NONBLOCK;
        Ok(match stream {
            Stdio::Null => Self::Path(c"/dev/null".into(), OFlag::O_RDWR),
            Stdio::Open(fd) => Self::Open(fd.as_raw_fd()),
            Stdio::Overwrite(path) => Self::Path(to_c_string(path)?, output | OFlag::O_TRUNC),
            Stdio::Append(path) => Self::Path(to_c_string(path)?, output),
        })
    }

    /// Returns the descriptor of the stream's target. Descriptors 0 to 2 are always open in a Rust
    /// program, so the result is greater than 2.
    fn open_descriptor(&self) -> Result<RawFd, Errno> {
        match self {
            Self::Open(fd) => Ok(*fd),
            Self::Path(path, flags) => {
                let flags = *flags | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
                let file = open(path.as_c_str(), flags, Mode::from_bits_truncate(0o666))?;
                if flags.contains(OFlag::O_NONBLOCK) {
                    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
                }
                Ok(file.into_raw_fd())
            }
        }
    }
}

impl<'a> ExecParameters<'a> {
    pub fn new(command: &'a Command) -> Result<Self, LaunchError> {
        let programs = if command.program.as_bytes().contains(&b'/') {
            to_c_strings([command.program])?
        } else {
            to_c_strings(
                env::split_paths(command.search_path).map(|dir| dir.join(command.program)),
            )?
        };
        let arguments = to_c_strings(command.arguments)?;
        let [input, output, error] = command.streams.map(StdioTarget::new);
        Ok(Self {
            command,
            parent_pid: getpid(),
            programs,
            interpreter: command.interpreter.map(to_c_string).transpose()?,
            script: command.script.map(to_c_string).transpose()?,
            directories: to_c_strings(command.directories)?,
            streams: [input?, output?, error?],
            argv: to_pointer_array(&arguments),
            _arguments: arguments,
            envp: to_pointer_array(command.environment),
            step: ExecStep::Session,
            errno: None,
        })
    }

    /// Returns the launch error, if any. Call only after the child has exec'd or exited.
    pub fn get_error(&self) -> Option<LaunchError> {
        let reason = match self.errno {
            Some(errno) => errno.desc(),
            None if self.step == ExecStep::Exec => return None,
            None => "timed out",
        };
        let command = self.command;
        let format_path = |path: Option<&Path>| path.unwrap_or(Path::new("")).display().to_string();
        let (operation, is_job_error) = match self.step {
            ExecStep::Session => ("start a session".into(), false),
            ExecStep::Cgroup => ("join the job's cgroup".into(), false),
            ExecStep::Limits => ("set the job's process limits".into(), true),
            ExecStep::Credentials => ("switch to the job's user".into(), false),
            ExecStep::Stream(index) => match command.streams.get(index) {
                Some(Stdio::Overwrite(path) | Stdio::Append(path)) => {
                    (format!("open {} for output", path.display()), true)
                }
                _ => ("connect the standard streams".into(), false),
            },
            ExecStep::Directory => (
                format!("enter {}", format_path(command.directories.last().map(AsRef::as_ref))),
                true,
            ),
            ExecStep::Interpreter => {
                (format!("run the interpreter {}", format_path(command.interpreter)), true)
            }
            ExecStep::Script => {
                (format!("read {} as the job's user", format_path(command.script)), false)
            }
            ExecStep::Exec => (format!("run {}", command.program.display()), true),
        };
        let is_node_error = matches!(
            self.errno,
            Some(Errno::EIO | Errno::ENOMEM | Errno::ENFILE | Errno::EMFILE | Errno::ESTALE)
        );
        let failure_source =
            if is_job_error && !is_node_error { FailureSource::Job } else { FailureSource::Node };
        Some(LaunchError { cause: format!("cannot {operation}: {reason}"), failure_source })
    }

    fn set_step(&mut self, step: ExecStep) {
        // SAFETY: the pointer is to the `step` field. The write is volatile, since the child may be
        // killed at any point.
        unsafe { ptr::write_volatile(&raw mut self.step, step) }
    }

    fn set_up_and_exec(&mut self) -> Result<Infallible, Errno> {
        let command = self.command;
        setsid()?;
        self.arm_timer()?;
        SigSet::empty().thread_set_mask()?;
        // SAFETY: no handler is installed.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
        if command.is_subreaper {
            prctl::set_child_subreaper(true)?;
        }

        self.set_step(ExecStep::Cgroup);
        for file in command.cgroups {
            write(open(file.as_c_str(), OFlag::O_WRONLY, Mode::empty())?, b"0")?;
        }

        self.set_step(ExecStep::Credentials);
        command.account.map_or(Ok(()), |account| account.switch_credentials())?;
        // A change of credentials clears the parent-death signal, so set it afterwards.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != self.parent_pid {
            return Err(Errno::ESRCH);
        }

        umask(Mode::from_bits_truncate(command.umask));
        self.connect_streams()?;

        self.set_step(ExecStep::Limits);
        for &(resource, soft, hard) in command.limits {
            setrlimit(resource, soft, hard)?;
        }

        self.set_step(ExecStep::Directory);
        try_each_path(&self.directories, chdir)
            .or_else(|errno| if self.directories.is_empty() { chdir(c"/") } else { Err(errno) })?;

        self.set_step(ExecStep::Interpreter);
        if let Some(interpreter) = &self.interpreter {
            access(interpreter.as_c_str(), AccessFlags::X_OK)?;
        }

        self.set_step(ExecStep::Script);
        if let Some(script) = &self.script {
            access(script.as_c_str(), AccessFlags::R_OK)?;
        }

        self.set_step(ExecStep::Exec);
        try_each_path(&self.programs, |program| {
            // SAFETY: `argv` and `envp` end in a null pointer, and point into `self` and its
            // `command`.
            unsafe { libc::execve(program.as_ptr(), self.argv.as_ptr(), self.envp.as_ptr()) };
            Err(Errno::last())
        })
    }

    fn arm_timer(&self) -> Result<(), Errno> {
        let deadline = *clock::to_timespec(self.command.deadline).as_ref();
        // SAFETY: `sigevent` and `itimerspec` are plain data, and every pointer is to a local.
        unsafe {
            let (mut event, mut setting) = mem::zeroed::<(libc::sigevent, libc::itimerspec)>();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
            setting.it_value = deadline;
            let (mut timer, clock): (c_int, _) = (0, libc::CLOCK_BOOTTIME);
            Errno::result(libc::syscall(libc::SYS_timer_create, clock, &event, &mut timer))?;
            let (absolute, old_setting) = (libc::TIMER_ABSTIME, ptr::null::<c_void>());
            Errno::result(libc::syscall(
                libc::SYS_timer_settime,
                timer,
                absolute,
                &setting,
                old_setting,
            ))?;
        }
        Ok(())
    }

    fn connect_streams(&mut self) -> Result<(), Errno> {
        // Duplicate the open descriptors and close the descriptors inherited from the parent before
        // opening any path, so that a child blocked on a path holds no other job's pipe open.
        for is_path_pass in [false, true] {
            for index in 0..3 {
                if matches!(self.streams[index], StdioTarget::Path(..)) == is_path_pass {
                    self.set_step(ExecStep::Stream(index));
                    let fd = self.streams[index].open_descriptor()?;
                    // SAFETY: the child has its own descriptor table.
                    Errno::result(unsafe { libc::dup2(fd, index as RawFd) })?;
                }
            }
            if !is_path_pass && self.command.inherited_fds.is_empty() {
                // SAFETY: the child has its own descriptor table. On a kernel without
                // `close_range`, the inherited descriptors are closed at exec.
                unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
            }
        }
        for descriptor in self.command.inherited_fds {
            fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        if self.command.has_terminal {
            // SAFETY: the `TIOCSCTTY` request takes an integer.
            Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) })?;
        }
        Ok(())
    }
}

/// Returns the first success of `operation` over `paths`. On failure, prefers any other error to
/// `ENOENT`.
fn try_each_path<T>(
    paths: &[CString],
    operation: impl Fn(&CStr) -> Result<T, Errno>,
) -> Result<T, Errno> {
    let mut last_error = Errno::ENOENT;
    for path in paths {
        match operation(path) {
            Ok(value) => return Ok(value),
            Err(Errno::ENOENT) => {}
            Err(errno) => last_error = errno,
        }
    }
    Err(last_error)
}

pub(super) extern "C" fn main(parameters: *mut c_void) -> c_int {
    // SAFETY: the parent passed a pointer to its `ExecParameters`, and is suspended.
    let parameters = unsafe { &mut *parameters.cast::<ExecParameters>() };
    let Err(errno) = parameters.set_up_and_exec();
    parameters.errno = Some(errno);
    127
}
