//! `hansa status` and `hansa doctor`.

use std::process::ExitCode;

use anyhow::Result;
use hansa_client::Client;
use hansa_reports::{Diagnostic, Severity};
use hansa_views::{JobCounts, SiteStatus};

use crate::output::{self, FormatOptions, format_variant, print_line};

pub fn print_status(client: &mut Client, format: FormatOptions) -> Result<()> {
    let status = SiteStatus::from(client.get_server_info()?);
    if format.json {
        return output::print_json(&status);
    }
    let JobCounts { queued, held, waiting, running, exiting } = status.jobs;
    let jobs = format!(
        "{} running, {queued} queued, {} held or waiting",
        running + exiting,
        held + waiting
    );
    let fields = [
        ("site", Some(format!("{}, version {}", status.site, status.version))),
        ("you", Some(format!("{}, {}", status.user, status.role))),
        ("default queue", status.default_queue),
        ("jobs", Some(jobs)),
    ];
    print_line(output::format_fields(
        fields.into_iter().chain(status.alerts.into_iter().map(|alert| ("alert", Some(alert)))),
    ))
}

/// Prints the diagnostics. The exit code is 1 if any has error severity, for use by monitoring
/// tools.
pub fn print_diagnostics(client: &mut Client, format: FormatOptions) -> Result<ExitCode> {
    let diagnostics = hansa_reports::collect_diagnostics(client)?;
    let format_diagnostic = |diagnostic: &Diagnostic| {
        format!(
            "{}: {}\n  {}",
            format_variant(diagnostic.severity),
            diagnostic.summary,
            diagnostic.advice
        )
    };
    match diagnostics.as_slice() {
        _ if format.json => output::print_json(&diagnostics)?,
        [] => print_line("Nothing is wrong.")?,
        diagnostics => {
            print_line(diagnostics.iter().map(format_diagnostic).collect::<Vec<_>>().join("\n"))?
        }
    }
    Ok(u8::from(diagnostics.iter().any(|diagnostic| diagnostic.severity == Severity::Error)).into())
}
