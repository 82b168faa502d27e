//! End-to-end test harness. It uses only the real `hansa` binary.
//!
//! ```no_run
//! let grid = hansa_tests::Grid::builder().with_sites(2).with_cpus(1).start();
//! let (origin, barrier) = (grid.get_site(1), grid.create_barrier("first"));
//! let id = origin.submit_job(&["-l", "walltime=60"], &format!("{barrier}; echo done; exit 3"));
//! barrier.wait_for_arrivals(1);
//! barrier.release_jobs();
//! assert_eq!(origin.wait_for_completion(&id).exit_status, Some(3));
//! assert_eq!(origin.read_job_stdout(&id).trim(), "done");
//! ```

mod barrier;
mod cleanup;
mod command;
mod daemon;
mod grid;
mod site;
mod terminal;
mod wait;

pub use barrier::JobBarrier;
pub use cleanup::run_cleanup;
pub use command::{
    BackgroundCommand, CommandOutput, TestCommand, build_hansa_command, get_binary_path,
};
pub use daemon::{Daemon, get_parent_pid, is_alive};
pub use grid::{Grid, GridBuilder};
pub use hansa_views as json;
pub use site::Site;
pub use terminal::PseudoterminalSession;
pub use wait::{WAIT_TIMEOUT, wait_for_value, wait_until};
