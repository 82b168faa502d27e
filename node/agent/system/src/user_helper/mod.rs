//! User helpers: short-lived processes that switch to a user's account before accessing that user's
//! paths.
//!
//! Standard input is a socket that carries the account and the [`HelperTask`], followed by the
//! transfer or log data. Standard output carries [`HelperMessage`]s.

pub mod checkpoint_directory;
mod cleanup;
mod copy;
mod message;
mod owned_files;
mod pool_account;
mod process;
mod request;
mod results;
mod staging_entry;
mod walk;

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use hansa_model::frame::{self, FrameError};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{chdir, setsid};

use self::message::send_helper_message;
use crate::account::Account;

pub use self::message::{HelperMessage, TransferError};
pub use self::process::HelperProcess;
pub use self::request::{ExecutorEndpoint, HelperTask, OriginEndpoint, StageOutScope};

const LOG_POLL_INTERVAL_MS: u16 = 100;

pub fn run_user_helper() -> Result<(), FrameError> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (account, task): (Account, HelperTask) = frame::read_frame(&mut socket)?;
    let switch_to_user = || {
        setsid()?;
        chdir("/")?;
        umask(Mode::from_bits_truncate(0o077));
        account.switch_credentials()?;
        prctl::set_pdeathsig(Signal::SIGKILL)
    };
    let result = match (switch_to_user(), task) {
        (Err(errno), _) => Err(TransferError::Permanent(format!(
            "cannot switch to user {}: {errno}",
            account.name
        ))),
        (_, HelperTask::StageIn { endpoint, quota }) => {
            copy::stage_in(&socket, &endpoint, &account, quota)
        }
        (_, HelperTask::Finish { endpoint, scope, succeeded }) => {
            copy::finish_attempt(&socket, &endpoint, &account, scope, succeeded)
        }
        (_, HelperTask::OriginStaging { endpoint, quota }) => {
            copy::serve_origin_transfer(&socket, &endpoint, quota)
        }
        (_, HelperTask::Checkpoint { endpoint, directory, operation }) => {
            endpoint.list_results(&account).and_then(|results| {
                directory
                    .run_operation(operation, &socket, results.as_ref())
                    .map_err(TransferError::with_path_context(&directory.0))
            })
        }
        (_, HelperTask::VmTransfer { endpoint, direction, is_sender, quota }) => {
            copy::transfer_vm_files(
                &socket,
                &endpoint,
                &account,
                direction,
                (!is_sender).then_some(quota),
            )
        }
        (_, HelperTask::CleanPoolAccount(directories)) => {
            pool_account::clean_pool_account(&account, &directories)
        }
        (_, HelperTask::Log(path)) => {
            send_log(&socket, &path).map_err(TransferError::with_path_context(&path))
        }
    };
    send_helper_message(&HelperMessage::Done(result));
    Ok(())
}

fn send_log(mut socket: &UnixStream, path: &Path) -> io::Result<()> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let mut file: File = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("the path is not a regular file"));
    }
    send_helper_message(&HelperMessage::Opened);
    loop {
        io::copy(&mut file, &mut socket)?;
        if poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], LOG_POLL_INTERVAL_MS)? > 0 {
            return io::copy(&mut file, &mut socket).map(drop);
        }
    }
}
