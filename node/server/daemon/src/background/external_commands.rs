//! Runs the external commands named in the site's policy: the fencing command and licence probes.

use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use hansa_model::{DurationMs, NodeName, Text};
use hansa_site::SiteEvent;
use hansa_transport::TaskMap;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::run::Server;

const FENCE_TIMEOUT: Duration = Duration::from_secs(300);
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_CAPTURED_OUTPUT_BYTES: u64 = 4096;
const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Debug, thiserror::Error)]
enum ExternalCommandError {
    #[error("cannot run the command: {0}")]
    Io(#[from] io::Error),
    #[error("the command timed out and was killed after {} s", .0.as_secs())]
    TimedOut(Duration),
    #[error("the command failed with {status}: {stderr:?}")]
    Failed { status: std::process::ExitStatus, stderr: String },
    #[error("the command printed {0:?}, expected an integer")]
    InvalidNumber(String),
}

pub(crate) async fn fence_node(server: Arc<Server>, node: NodeName, mut command: Vec<String>) {
    command.push(node.to_string());
    let result = run_command(&command, FENCE_TIMEOUT).await;
    match &result {
        Ok(_) => tracing::warn!(%node, "the node has been fenced"),
        Err(error) => tracing::error!(%node, %error, "the fencing command failed"),
    }
    server.engine.submit_event(SiteEvent::Fenced { node, succeeded: result.is_ok() });
}

/// Runs the probes on the leader only. They are restarted when this replica becomes leader or the
/// policy changes.
pub(super) async fn maintain_probes(server: Arc<Server>) {
    let (mut status_receiver, mut probes) = (server.status.clone(), TaskMap::default());
    loop {
        let status = status_receiver.borrow_and_update().clone();
        // The policy's pointer identifies its version: `status` holds the `Arc`, so the address
        // cannot be reused.
        let version = (status.leader_session, Arc::as_ptr(&status.policy).addr());
        let active_probes = (status.policy.resources.iter())
            .filter(|(_, resource)| status.leader_session.is_some() && !resource.probe.is_empty())
            .map(|(name, resource)| {
                (name.clone(), resource.probe.clone(), resource.probe_every, version)
            });
        probes.reconcile_tasks(active_probes, |(name, command, interval, _)| {
            run_probe(server.clone(), name, command, interval)
        });
        if status_receiver.changed().await.is_err() {
            return;
        }
    }
}

async fn run_probe(
    server: Arc<Server>,
    resource: Text,
    command: Vec<String>,
    interval: DurationMs,
) {
    loop {
        let free_count = run_command(&command, PROBE_TIMEOUT).await.and_then(|output| {
            output.parse().map_err(|_| ExternalCommandError::InvalidNumber(output))
        });
        let free_count =
            free_count.inspect_err(|error| tracing::warn!(%resource, %error, "the probe failed"));
        server.engine.submit_event(SiteEvent::Licences {
            resource: resource.clone(),
            free_count: free_count.ok(),
        });
        sleep(Duration::from_millis(interval.0)).await;
    }
}

/// Runs `command` without a shell, in a minimal environment, and returns its stdout. The command's
/// process group is killed before the function returns.
async fn run_command(
    command: &[String],
    command_timeout: Duration,
) -> Result<String, ExternalCommandError> {
    let (program, arguments) =
        command.split_first().ok_or(io::Error::other("the command is empty"))?;
    let mut child = Command::new(program)
        .args(arguments)
        .env_clear()
        .env("PATH", SEARCH_PATH)
        .current_dir("/")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let group = child.id().map(|id| KillOnDrop(Pid::from_raw(id as i32)));
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let exit = async {
        let status = child.wait().await;
        drop(group);
        status
    };
    let result = timeout(command_timeout, async {
        tokio::try_join!(exit, read_truncated_output(stdout), read_truncated_output(stderr))
    });
    let (status, output, stderr) =
        result.await.map_err(|_| ExternalCommandError::TimedOut(command_timeout))??;
    if status.success() { Ok(output) } else { Err(ExternalCommandError::Failed { status, stderr }) }
}

/// Reads `pipe` to end of file and returns the first `MAX_CAPTURED_OUTPUT_BYTES` bytes.
async fn read_truncated_output(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<String> {
    let mut captured = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(MAX_CAPTURED_OUTPUT_BYTES).read_to_end(&mut captured).await?;
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    }
    Ok(String::from_utf8_lossy(&captured).trim().into())
}

struct KillOnDrop(Pid);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn run_shell(
        script: &str,
        command_timeout: Duration,
    ) -> Result<String, ExternalCommandError> {
        let command = ["/bin/sh", "-c", script].map(String::from);
        run_command(&command, command_timeout).await
    }

    #[tokio::test]
    async fn run_command_returns_output_or_failure_cause() {
        let command_timeout = PROBE_TIMEOUT;
        assert_eq!(
            run_shell("printf ' 12%s\\r\\n' $HOME; sleep 600 &", command_timeout).await.unwrap(),
            "12"
        );
        assert_eq!(run_shell("yes | head -c 1000000", command_timeout).await.unwrap().len(), 4095);
        let error = run_shell("echo no server >&2; exit 3", command_timeout).await.unwrap_err();
        assert_eq!(error.to_string(), "the command failed with exit status: 3: \"no server\"");
        let error = run_shell("sleep 600", Duration::from_millis(10)).await.unwrap_err();
        assert!(error.to_string().contains("killed"));
    }
}
