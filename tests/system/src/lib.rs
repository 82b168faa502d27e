//! Helpers shared by the system suites, in addition to the end-to-end test harness.

mod account;
mod cgroup;
mod deployment;
mod execution_log;
mod load;
mod network;
mod process;
mod progress;
mod settings;

pub use account::Account;
pub use cgroup::Cgroup;
pub use deployment::{Deployment, Site, SiteConfig};
pub use execution_log::ExecutionLog;
pub use load::{LoadGenerator, LoadResult};
pub use network::{Host, Network};
pub use process::DaemonProcess;
pub use progress::wait_while_progressing;
pub use settings::{create_public_directory, get_shared_path, read_setting};
