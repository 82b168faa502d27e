//! `hansa backup`: saves a backup of the running site.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hansa_client::Client;
use tempfile::NamedTempFile;

use crate::output::{format_bytes, print_line};

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The output file. It gets mode 0600 and is replaced only by a complete backup. `-` is
    /// standard output
    file: PathBuf,
}

impl BackupArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        if self.file == Path::new("-") {
            ensure!(
                !io::stdout().is_terminal(),
                "cannot write the backup to a terminal: it contains private keys"
            );
            return Ok(client.write_backup(&mut io::stdout().lock()).map(drop)?);
        }
        let cannot_write = || format!("cannot write {}", self.file.display());
        let path = std::path::absolute(&self.file).with_context(cannot_write)?;
        // Renaming onto a device or pipe would replace it with a regular file.
        let is_replaceable = path.metadata().map_or(true, |metadata| metadata.is_file());
        ensure!(is_replaceable, "{} is not a regular file; `-` writes to a pipe", path.display());
        let directory = path.parent().with_context(cannot_write)?;
        let mut temporary_file = NamedTempFile::new_in(directory).with_context(cannot_write)?;
        let size = client.write_backup(&mut temporary_file)?;
        let persist = || {
            temporary_file.as_file().sync_all()?;
            temporary_file.persist(&path)?;
            File::open(directory)?.sync_all()
        };
        persist().with_context(cannot_write)?;
        print_line(format!("Saved {} to {}", format_bytes(size), self.file.display()))
    }
}
