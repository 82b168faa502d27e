//! `hansa manuals`: generates man pages and shell completions for packagers.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::command::HansaCli;

const PBS_MANUAL_DESCRIPTION: &str = "\
Its options, output and exit codes match the OpenPBS command of this name. It rejects any option \
that Hansa does not support, and names it in the error. See user-guide.md and pbs-differences.md in /usr/share/doc/hansa, and hansa(1).";

pub fn write_manuals(directory: &Path) -> Result<()> {
    let (man_directory, pbs_directory) = (directory.join("man"), directory.join("pbs"));
    let write_files = || -> std::io::Result<()> {
        fs::create_dir_all(&man_directory)?;
        fs::create_dir_all(&pbs_directory)?;
        clap_mangen::generate_to(HansaCli::command(), &man_directory)?;
        for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
            clap_complete::generate_to(shell, &mut HansaCli::command(), "hansa", directory)?;
        }
        for (name, usage) in hansa_pbs::iter_command_usages() {
            let command =
                Command::new(name).about("a PBS command, for Hansa").disable_help_flag(true);
            let text = format!("{name} {}\n\n{PBS_MANUAL_DESCRIPTION}", usage.replace("\n\t", " "));
            clap_mangen::generate_to(command.long_about(text), &pbs_directory)?;
        }
        Ok(())
    };
    write_files().with_context(|| format!("cannot write to {}", directory.display()))
}
