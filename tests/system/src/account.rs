//! Real user accounts that exist for the duration of one test.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use hansa_tests::{TestCommand, run_cleanup};
use nix::unistd::User;
use tempfile::TempDir;

use crate::create_public_directory;

const FIRST_UNUSED_UID: u32 = 10_000_000;

/// An account with its own group and a private home directory. All three are removed on drop.
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
    _parent_directory: TempDir,
}

impl Account {
    pub fn new(prefix: &str) -> Self {
        Self::with_name(Self::generate_name(prefix))
    }

    /// Returns an account name that starts with `prefix` and is unique among concurrent tests.
    pub fn generate_name(prefix: &str) -> String {
        static NEXT_ACCOUNT_NUMBER: AtomicU32 = AtomicU32::new(0);
        format!(
            "{prefix}{}x{}",
            std::process::id(),
            NEXT_ACCOUNT_NUMBER.fetch_add(1, Ordering::Relaxed)
        )
    }

    /// Creates an account whose uid is outside the range that `useradd` reuses, so that no file or
    /// process of an earlier account belongs to it.
    pub fn with_unused_uid(prefix: &str) -> Self {
        static NEXT_UID_OFFSET: AtomicU32 = AtomicU32::new(0);
        let offset = std::process::id() * 16 + NEXT_UID_OFFSET.fetch_add(1, Ordering::Relaxed);
        let uid = (FIRST_UNUSED_UID + offset).to_string();
        Self::create_account(Self::generate_name(prefix), &["--uid", &uid])
    }

    pub fn with_name(name: String) -> Self {
        Self::create_account(name, &[])
    }

    fn create_account(name: String, extra_options: &[&str]) -> Self {
        let parent = create_public_directory();
        let home = parent.path().join(&name);
        let options = ["--user-group", "--create-home", "--key", "HOME_MODE=0700", "--no-log-init"];
        let command = TestCommand::new("useradd").args(&options).args(&[
            "--shell",
            "/bin/bash",
            "--home-dir",
        ]);
        command.arg(&home).args(extra_options).arg(&name).expect_success();
        let user =
            User::from_name(&name).ok().flatten().expect("the account must exist after useradd");
        Self {
            name,
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
            home,
            _parent_directory: parent,
        }
    }

    /// Returns the arguments to prepend to a command to run it as this account.
    pub fn build_command_prefix(&self) -> Vec<String> {
        let Self { name, uid, gid, home, .. } = self;
        let setpriv = format!("setpriv --reuid={uid} --regid={gid} --init-groups");
        let command_line =
            format!("{setpriv} env USER={name} LOGNAME={name} HOME={}", home.display());
        command_line.split(' ').map(str::to_owned).collect()
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        run_cleanup(|| {
            _ = TestCommand::new("userdel").args(&["--force", &self.name]).capture_output()
        });
    }
}
