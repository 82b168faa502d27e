//! Reports computed from a site's responses: diagnostics, usage and policy differences.
//!
//! They are computed on the client side, once, for both the commands and the HTTP API.

mod ca;
mod diagnostics;
mod policy;
mod problems;
mod swf;
mod usage;
mod versions;

pub use ca::{ROTATION_REMINDER, rotate_ca};
pub use diagnostics::{Diagnostic, DiagnosticKind, Severity, collect_diagnostics, has_leader};
pub use policy::apply_policy;
pub use swf::export_swf;
pub use usage::{
    SiteBalance, UsageGrouping, UsageSummary, aggregate_usage, format_csv, get_site_balances,
};
