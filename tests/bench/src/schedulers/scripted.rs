//! Runs Slurm and Grid Engine, which a setup script installs and starts in a separate network
//! namespace.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{CommandSet, SchedulerInstance, read_pid};
use crate::shell::{ShellEnvironment, capture_stdout};

pub struct SetupScript {
    /// File name in `tests/bench/peers`.
    file_name: &'static str,
    server_program: &'static str,
    command_set: CommandSet<'static>,
}

pub const SLURM: SetupScript = SetupScript {
    file_name: "slurm.sh",
    server_program: "/usr/sbin/slurmctld",
    command_set: CommandSet {
        submit: "sbatch --parsable -o /dev/null -e /dev/null",
        array: "--array=",
        list: "squeue",
        status: "scontrol show job",
    },
};

pub const SLURM_FEDERATION: SetupScript = SetupScript { file_name: "slurm-federation.sh", ..SLURM };

pub const GRID_ENGINE: SetupScript = SetupScript {
    file_name: "gridengine.sh",
    server_program: "sge_qmaster",
    command_set: CommandSet {
        submit: "qsub -terse -o /dev/null -e /dev/null",
        array: "-t ",
        list: "qstat",
        status: "qstat -j",
    },
};

pub struct ScriptedScheduler {
    shell: ShellEnvironment,
    setup_script: SetupScript,
}

pub fn start_instance(
    shell: ShellEnvironment,
    setup_script: SetupScript,
) -> Result<ScriptedScheduler> {
    let mut instance = ScriptedScheduler { shell, setup_script };
    let exports = capture_stdout(instance.build_script_command("up").stderr(Stdio::inherit()))?;
    instance.shell.source_script(&exports)?;
    // Enter the scheduler's network namespace once at startup, so that the cost of `setns` is
    // excluded from timed commands.
    setns(File::open(instance.get_namespace_path()?)?, CloneFlags::CLONE_NEWNET)?;
    Ok(instance)
}

impl ScriptedScheduler {
    /// Builds the setup script's command for `action`. It inherits the caller's whole environment,
    /// which the script may need to install packages.
    fn build_script_command(&self, action: &str) -> Command {
        let mut command = Command::new("bash");
        command.arg(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(self.setup_script.file_name),
        );
        command.arg(action).arg(self.shell.dir.join("state"));
        command
    }

    fn get_namespace_path(&self) -> Result<&Path> {
        let (_, path) = self
            .shell
            .get_variable("PEER_ENTER")?
            .split_once('=')
            .context("PEER_ENTER has no --net=PATH option")?;
        Ok(Path::new(path))
    }

    /// Kills every process in the scheduler's network namespace except the benchmark process.
    /// Killing is much faster than cancelling the backlog, and leaves no helper process waiting for
    /// its server.
    fn kill_all_processes(&self) -> Result<()> {
        let name = self
            .get_namespace_path()?
            .file_name()
            .context("the namespace path has no file name")?;
        let pids = capture_stdout(Command::new("ip").args(["netns", "pids"]).arg(name))?;
        let pids = pids.lines().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw);
        for pid in pids.filter(|pid| *pid != Pid::this()) {
            _ = kill(pid, Signal::SIGKILL);
        }
        Ok(())
    }
}

impl SchedulerInstance for ScriptedScheduler {
    fn get_shell(&self) -> &ShellEnvironment {
        &self.shell
    }

    fn get_command_set(&self) -> CommandSet<'_> {
        self.setup_script.command_set
    }

    fn get_server_pid(&self) -> Result<Pid> {
        read_pid(self.shell.get_variable("PEER_SERVER_PIDFILE")?)
    }

    fn build_server_command(&self) -> Result<Command> {
        self.shell.build_command(self.setup_script.server_program)
    }
}

impl Drop for ScriptedScheduler {
    fn drop(&mut self) {
        _ = self.kill_all_processes();
        if let Err(error) = capture_stdout(&mut self.build_script_command("down")) {
            eprintln!("{error:#}");
        }
    }
}
