//! Starts a user helper process from the event loop and connects it to a stream.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::{future, io};

use hansa_agent_core::AgentInput;
use hansa_agent_system::account::{Account, AccountCache, AccountError};
use hansa_agent_system::pool_cleanup::{self, PoolCleanupError};
use hansa_agent_system::reexec::{USER_HELPER_ROLE, build_helper_command};
use hansa_agent_system::user_helper::{HelperMessage, HelperTask, TransferError};
use hansa_api::{AccountLeaseId, AgentToServerMessage, Assignment};
use hansa_model::frame::FrameError;
use hansa_model::{DurationMs, TransferProgress, UserName};
use hansa_transport::{Stream, frames};
use nix::sys::socket::{Shutdown, shutdown};
use tokio::io::{AsyncWriteExt, BufReader, copy_buf};
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStdout, Command};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{AgentContext, AgentEvent};

const BUFFER_BYTES: usize = 256 << 10;

impl AgentContext {
    pub(super) async fn get_job_account(
        self: &Arc<Self>,
        job: &Arc<Assignment>,
    ) -> Result<Arc<Account>, TransferError> {
        let (job, config) = (job.clone(), self.wait_for_config().await);
        self.look_up_account(move |accounts| accounts.find_job_account(&job, &config)).await
    }

    pub(super) async fn get_account_by_name(
        self: &Arc<Self>,
        name: UserName,
    ) -> Result<Arc<Account>, TransferError> {
        let config = self.wait_for_config().await;
        self.look_up_account(move |accounts| accounts.find_account(&name, None, &config)).await
    }

    /// Like [`Self::get_account_by_name`], but rejects an account that is locked or has expired.
    pub(super) async fn get_enabled_account(
        self: &Arc<Self>,
        name: UserName,
    ) -> Result<Arc<Account>, TransferError> {
        let config = self.wait_for_config().await;
        let find_account = move |accounts: &AccountCache| {
            accounts.check_enabled(&name)?;
            accounts.find_account(&name, None, &config)
        };
        self.look_up_account(find_account).await
    }

    /// Reports to the server whether a remote job could run on this node as `account`.
    pub(super) async fn report_account(self: Arc<Self>, account: UserName) {
        let (name, config) = (account.clone(), self.wait_for_config().await);
        let context = self.clone();
        let find_account = move || {
            context.accounts.check_enabled(&name)?;
            context.accounts.find_remote_job_account(&name, &config)
        };
        let result = spawn_blocking(find_account).await;
        let is_disabled = matches!(result, Ok(Err(AccountError::Disabled(..))));
        let error = match result {
            Ok(result) => result.err().map(|error| error.to_string()),
            Err(error) => Some(error.to_string()),
        };
        self.server_connection.send(AgentToServerMessage::Account { account, error, is_disabled });
    }

    /// Cleans the pool account of `lease`, and passes the result to the state machine.
    pub(super) async fn clean_pool_account(
        self: Arc<Self>,
        lease: AccountLeaseId,
        scratch_roots: Vec<PathBuf>,
    ) {
        let (context, name, config) =
            (self.clone(), lease.account.clone(), self.wait_for_config().await);
        let clean_account = move || -> Result<(), PoolCleanupError> {
            let account = context.accounts.find_remote_job_account(&name, &config)?;
            pool_cleanup::clean_pool_account(&account, &context.paths, &scratch_roots)
        };
        let error = match spawn_blocking(clean_account).await {
            Ok(result) => result.err().map(|error| error.to_string()),
            Err(error) => Some(error.to_string()),
        };
        match &error {
            None => tracing::info!(account = %lease.account, "cleaned a pool account"),
            Some(error) => {
                tracing::warn!(account = %lease.account, error, "cannot clean a pool account")
            }
        }
        self.send_event(AgentEvent::StateMachine(AgentInput::AccountCleaned(lease, error)));
    }

    async fn look_up_account(
        self: &Arc<Self>,
        find: impl FnOnce(&AccountCache) -> Result<Arc<Account>, AccountError> + Send + 'static,
    ) -> Result<Arc<Account>, TransferError> {
        let context = self.clone();
        match spawn_blocking(move || find(&context.accounts)).await {
            Ok(Ok(account)) => Ok(account),
            Ok(Err(error @ AccountError::Lookup(..))) => {
                Err(TransferError::Transient(error.to_string()))
            }
            Ok(Err(error)) => Err(TransferError::Permanent(error.to_string())),
            Err(error) => Err(TransferError::Transient(error.to_string())),
        }
    }
}

/// A user helper process with async I/O. It is killed on drop.
pub struct AsyncHelperProcess {
    process: Child,
    pub socket: UnixStream,
    messages: ChildStdout,
}

impl AsyncHelperProcess {
    pub async fn spawn(account: &Account, task: &HelperTask) -> Result<Self, TransferError> {
        let start = async {
            let (parent_socket, child_socket) = std::os::unix::net::UnixStream::pair()?;
            let mut command = Command::from(build_helper_command(USER_HELPER_ROLE));
            command.stdin(OwnedFd::from(child_socket)).stdout(Stdio::piped()).stderr(Stdio::null());
            let mut process = command.kill_on_drop(true).spawn()?;
            let messages =
                process.stdout.take().ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
            parent_socket.set_nonblocking(true)?;
            let mut socket = UnixStream::from_std(parent_socket)?;
            frames::write_frame(&mut socket, &(account, task)).await?;
            Ok::<_, FrameError>(Self { process, socket, messages })
        };
        start
            .await
            .map_err(|error| TransferError::Transient(format!("cannot start a helper: {error}")))
    }

    /// Waits for [`HelperMessage::Opened`] or the helper's result.
    pub async fn wait_for_result(&mut self) -> Result<(), TransferError> {
        read_helper_result(&mut self.messages, None, |_| {}).await
    }

    /// Relays bytes between the helper and `stream` until the helper finishes or reports no
    /// progress for `stall_timeout`.
    pub async fn run_transfer(
        mut self,
        stream: Stream,
        stall_timeout: Option<DurationMs>,
        on_progress: impl Fn(TransferProgress),
    ) -> Result<(), TransferError> {
        let completion = async {
            let result = read_helper_result(&mut self.messages, stall_timeout, on_progress).await;
            // Killing a stalled helper ends the relay. The kill fails if the helper has already
            // exited.
            let _ = self.process.start_kill();
            result
        };
        tokio::join!(completion, relay_streams(&mut self.socket, stream)).0
    }
}

/// Relays bytes in both directions until `local` reaches EOF. Its remaining output is forwarded
/// even if it has stopped reading.
pub async fn relay_streams(local: &mut UnixStream, remote: Stream) {
    let ((remote_reader, mut remote_writer), (local_reader, mut local_writer)) =
        (remote.into_inner(), local.split());
    let inbound = async {
        let _ =
            copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, remote_reader), &mut local_writer)
                .await;
        let _ = local_writer.shutdown().await;
        future::pending().await
    };
    let mut local_reader = BufReader::with_capacity(BUFFER_BYTES, local_reader);
    tokio::select! {
        _ = copy_buf(&mut local_reader, &mut remote_writer) => {}
        () = inbound => {}
    }
    // If `remote` failed, `local` must not stay blocked in a write.
    let _ = shutdown(local.as_raw_fd(), Shutdown::Both);
}

async fn read_helper_result(
    messages: &mut ChildStdout,
    stall_timeout: Option<DurationMs>,
    on_progress: impl Fn(TransferProgress),
) -> Result<(), TransferError> {
    loop {
        let message = match stall_timeout {
            None => frames::read_frame(messages).await,
            Some(duration) => {
                timeout(duration.into(), frames::read_frame(messages)).await.map_err(|_| {
                    TransferError::Permanent(format!(
                        "the transfer made no progress for {duration}"
                    ))
                })?
            }
        };
        match message {
            Ok(HelperMessage::Progress(progress)) => on_progress(progress),
            Ok(HelperMessage::Opened) => return Ok(()),
            Ok(HelperMessage::Done(result)) => return result,
            Err(_) => return Err(TransferError::Transient("a helper was killed".into())),
        }
    }
}
