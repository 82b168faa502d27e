//! `hansa links`: creates symbolic links with the PBS command names, which another scheduler may
//! already use in `/usr/bin`.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::output::print_line;

const MAIN_BINARY: &str = "hansa";
const PBS_BINARY: &str = "hansa-pbs";

#[derive(clap::Args)]
pub struct LinksArgs {
    dir: PathBuf,
}

impl LinksArgs {
    pub fn run_command(self) -> Result<()> {
        create_pbs_links(&self.dir)?;
        print_line(format!(
            "Linked in {}: {}",
            self.dir.display(),
            hansa_pbs::COMMAND_NAMES.join(" ")
        ))
    }
}

pub fn get_executable_path() -> Result<PathBuf> {
    env::current_exe().context("cannot determine the path of the current executable")
}

/// Creates the PBS command links in `directory`, replacing existing links to Hansa. Changes nothing
/// if any name is used by another file.
pub fn create_pbs_links(directory: &Path) -> Result<()> {
    let main_binary = get_executable_path()?;
    let target = Some(main_binary.with_file_name(PBS_BINARY))
        .filter(|pbs_binary| pbs_binary.is_file())
        .unwrap_or(main_binary);
    let is_hansa_binary = |link_target: PathBuf| {
        link_target == target
            || [MAIN_BINARY, PBS_BINARY]
                .map(|name| Some(OsStr::new(name)))
                .contains(&link_target.file_name())
    };
    let links: Vec<_> = hansa_pbs::COMMAND_NAMES.iter().map(|name| directory.join(name)).collect();
    for link in &links {
        let is_free =
            link.symlink_metadata().is_err() || link.read_link().is_ok_and(is_hansa_binary);
        ensure!(
            is_free,
            "{} exists and is not a link to Hansa; remove it, or specify another directory",
            link.display()
        );
    }
    fs::create_dir_all(directory)
        .with_context(|| format!("cannot create directory {}", directory.display()))?;
    for link in links.iter() {
        replace_symlink(link, &target)?;
    }
    Ok(())
}

/// Replaces `link` atomically by a rename, so that the name exists at all times.
pub fn replace_symlink(link: &Path, target: &Path) -> Result<()> {
    let temporary_path = link.with_added_extension(std::process::id().to_string());
    let linked = symlink(target, &temporary_path).and_then(|()| fs::rename(&temporary_path, link));
    linked.with_context(|| format!("cannot create the symbolic link {}", link.display()))
}
