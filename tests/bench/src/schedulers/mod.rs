//! The schedulers under test: their startup and their command syntax.

mod hansa;
mod hyperqueue;
mod scripted;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::BenchArgs;
use crate::shell::{ShellEnvironment, wait_until};
use crate::timing::read_resident_mib;

pub use hansa::DemoGrid;

/// CPU count of each scheduler's single node. The other schedulers' setup scripts hard-code this
/// value.
pub const NODE_CPU_COUNT: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum SchedulerUnderTest {
    /// Hansa without cgroups or a login shell, like the other schedulers
    Hansa,
    /// Hansa with a cgroup for each job and no login shell
    HansaCgroup,
    /// Hansa with a cgroup and a login shell for each job
    HansaDefault,
    Slurm,
    Gridengine,
    Hyperqueue,
    /// Two paired Hansa sites without cgroups or a login shell
    HansaPair,
    /// Two Slurm clusters with slurmdbd and MariaDB
    SlurmFederation,
}

/// The command lines of one scheduler. All job output is discarded.
#[derive(Clone, Copy)]
pub struct CommandSet<'a> {
    /// Submit command, to which the script path is appended. It prints the job id.
    pub submit: &'a str,
    /// Array option, to which the task range is appended without a separator.
    pub array: &'static str,
    /// List command. It prints at least one line per pending job.
    pub list: &'static str,
    /// Status command, to which the job id is appended.
    pub status: &'static str,
}

/// A running scheduler. Dropping it terminates all of its processes.
pub trait SchedulerInstance: Sync {
    fn get_shell(&self) -> &ShellEnvironment;
    fn get_command_set(&self) -> CommandSet<'_>;
    fn get_server_pid(&self) -> Result<Pid>;
    /// Builds the command that restarts the server with its existing state.
    fn build_server_command(&self) -> Result<Command>;

    /// Returns the signal that makes the server save its state and exit.
    fn get_stop_signal(&self) -> Signal {
        Signal::SIGTERM
    }

    fn stop_server(&self) -> Result<()> {
        let server_pid = self.get_server_pid()?;
        kill(server_pid, self.get_stop_signal())?;
        wait_until("the server stops", || Ok(read_resident_mib(server_pid).is_err()))
    }
}

impl SchedulerUnderTest {
    pub fn list_available() -> Vec<Self> {
        let has_hq = ShellEnvironment::new(Path::new("/")).build_command("hq").is_ok();
        let all_schedulers = Self::value_variants().iter().copied();
        let single_site = all_schedulers
            .filter(|scheduler| !matches!(scheduler, Self::HansaPair | Self::SlurmFederation));
        single_site.filter(|scheduler| has_hq || *scheduler != Self::Hyperqueue).collect()
    }

    pub fn get_title(self) -> &'static str {
        match self {
            Self::Hansa => "Hansa, bare",
            Self::HansaCgroup => "Hansa, cgroup",
            Self::HansaDefault => "Hansa, default",
            Self::Slurm => "Slurm",
            Self::Gridengine => "Grid Engine",
            Self::Hyperqueue => "HyperQueue",
            Self::HansaPair => "Hansa, two sites",
            Self::SlurmFederation => "Slurm, two clusters",
        }
    }

    pub fn is_third_party(self) -> bool {
        matches!(self, Self::Slurm | Self::Gridengine | Self::Hyperqueue | Self::SlurmFederation)
    }

    /// Starts the scheduler in `dir`. May move the calling thread into the instance's network
    /// namespace.
    pub fn start_instance(
        self,
        dir: &Path,
        options: &BenchArgs,
    ) -> Result<Box<dyn SchedulerInstance>> {
        let shell = ShellEnvironment::new(dir);
        Ok(match self {
            Self::Hansa => Box::new(DemoGrid::start_grid(shell, options, "--sites 1 --bare")?),
            Self::HansaCgroup => Box::new(
                DemoGrid::start_grid(shell, options, "--sites 1")?
                    .with_policy("[execution]\nlogin_shell = false")?,
            ),
            Self::HansaDefault => {
                Box::new(DemoGrid::start_grid(shell, options, "--sites 1")?.with_default_profile()?)
            }
            Self::Slurm => Box::new(scripted::start_instance(shell, scripted::SLURM)?),
            Self::Gridengine => Box::new(scripted::start_instance(shell, scripted::GRID_ENGINE)?),
            Self::Hyperqueue => Box::new(hyperqueue::start_instance(shell)?),
            Self::HansaPair => Box::new(DemoGrid::start_grid(shell, options, "--sites 2 --bare")?),
            Self::SlurmFederation => {
                Box::new(scripted::start_instance(shell, scripted::SLURM_FEDERATION)?)
            }
        })
    }
}

fn read_pid(file: impl AsRef<Path>) -> Result<Pid> {
    Ok(Pid::from_raw(std::fs::read_to_string(file)?.trim().parse()?))
}
