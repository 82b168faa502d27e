//! `hansa config`: validates, applies and shows the site's policy.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hansa_client::Client;
use hansa_model::policy::PolicySource;
use hansa_verifier::Verifier;
use hansa_views::UnschedulableJob;

use crate::output::{self, FormatOptions, TableRow, print_line};

#[derive(clap::Subcommand)]
pub enum ConfigCommand {
    /// Validate a policy file and its scripts, without a server
    Check { file: PathBuf },
    /// Apply a policy, and show the diff and the pending jobs that become unschedulable
    Apply {
        file: PathBuf,
        /// Show the result without applying the policy
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: FormatOptions,
    },
    /// Print the current policy
    Show {
        /// Print this script instead, named by its path in the policy file
        script: Option<String>,
    },
}

impl ConfigCommand {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        match self {
            Self::Check { file } => load_and_validate_policy(&file)
                .and_then(|_| print_line(format!("{} is valid", file.display()))),
            Self::Apply { file, dry_run, format } => {
                apply_policy_file(client, &file, dry_run, format)
            }
            Self::Show { script } => print_policy_file(&client.get_policy()?, script),
        }
    }
}

/// Prints the text of `source`, or its script with the path `script`.
pub(super) fn print_policy_file(source: &PolicySource, script: Option<String>) -> Result<()> {
    let text = script.map_or(Ok(&source.text), |path| {
        let found = source.scripts.get(&path);
        found.with_context(|| format!("the policy has no script {path:?}"))
    })?;
    Ok(output::open_sanitized_stdout().write_all(text.as_bytes())?)
}

pub fn load_and_validate_policy(file: &Path) -> Result<(PolicySource, Verifier)> {
    let source = hansa_verifier::load_policy(file)?;
    // The file does not contain the site's name, and no validation depends on it.
    let verifier = Verifier::new("site".parse()?, &source);
    Ok((source, verifier.with_context(|| file.display().to_string())?))
}

fn apply_policy_file(
    client: &mut Client,
    file: &Path,
    dry_run: bool,
    format: FormatOptions,
) -> Result<()> {
    let (source, _) = load_and_validate_policy(file)?;
    let change = hansa_reports::apply_policy(client, &source, dry_run)?;
    if format.json {
        return output::print_json(&change);
    }
    print_line(if change.difference.is_empty() { "No line changes." } else { &change.difference })?;
    if !change.stranded.is_empty() {
        print_line("Under this policy no site can run these waiting jobs:")?;
        output::print_table(&change.stranded)?;
    }
    print_line(if dry_run { "Not applied: this was a dry run." } else { "Applied." })
}

impl TableRow for UnschedulableJob {
    const COLUMNS: &[&str] = &["job", "reason"];

    fn format_cells(&self) -> Vec<String> {
        vec![self.job.clone(), self.reason.clone()]
    }
}
