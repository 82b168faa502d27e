//! Runs HyperQueue with one worker and one server. The server uses a journal, so that jobs persist
//! across restarts.

use std::process::Command;

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::{CommandSet, NODE_CPU_COUNT, SchedulerInstance};
use crate::shell::{BackgroundProcess, ShellEnvironment, capture_stdout, wait_until};

const SERVER_COMMAND: &str = "hq server start --host 127.0.0.1 --journal journal";

pub struct HyperQueueInstance {
    shell: ShellEnvironment,
    _worker: BackgroundProcess,
    server: BackgroundProcess,
}

pub fn start_instance(mut shell: ShellEnvironment) -> Result<HyperQueueInstance> {
    shell.source_script("export HQ_SERVER_DIR=\"$PWD/server\"")?;
    let server = BackgroundProcess::spawn(&mut shell.parse_command_line(SERVER_COMMAND)?)?;
    wait_until("the hq server responds", || {
        Ok(capture_stdout(&mut shell.parse_command_line("hq server info")?).is_ok())
    })?;
    let worker = BackgroundProcess::spawn(
        &mut shell.parse_command_line(&format!("hq worker start --cpus {NODE_CPU_COUNT}"))?,
    )?;
    Ok(HyperQueueInstance { shell, _worker: worker, server })
}

impl SchedulerInstance for HyperQueueInstance {
    fn get_shell(&self) -> &ShellEnvironment {
        &self.shell
    }

    fn get_command_set(&self) -> CommandSet<'_> {
        CommandSet {
            submit: "hq --output-mode=quiet submit --stdout=none --stderr=none",
            array: "--array=",
            list: "hq job list",
            status: "hq job info",
        }
    }

    fn get_server_pid(&self) -> Result<Pid> {
        Ok(Pid::from_raw(self.server.0.id().try_into()?))
    }

    fn get_stop_signal(&self) -> Signal {
        Signal::SIGINT
    }

    fn build_server_command(&self) -> Result<Command> {
        self.shell.parse_command_line(SERVER_COMMAND)
    }
}
