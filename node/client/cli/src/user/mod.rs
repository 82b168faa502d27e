//! Commands available to every user.

mod cluster;
mod job_tracking;
mod jobs;
mod json_output;
mod lint;
mod report;
mod run;
mod tables;
mod web;

pub use cluster::ClusterCommand;
pub use job_tracking::{LogsArgs, RedeliverArgs, WaitArgs, WhyArgs};
pub use jobs::JobsArgs;
pub use lint::LintArgs;
pub use report::ReportArgs;
pub use run::RunArgs;
pub use web::{WebArgs, create_sign_in_link};
