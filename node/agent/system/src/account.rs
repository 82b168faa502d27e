//! Looks up local accounts, checks that they may run jobs, and switches credentials to them.

use std::collections::HashMap;
use std::ffi::CString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use hansa_api::{AgentConfig, Assignment};
use hansa_model::{DurationMs, FailureSource, GroupName, TimestampMs, UserName};
use nix::errno::Errno;
use nix::unistd::{Group, User, geteuid, getgrouplist};
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::lock::LockExt;
use crate::shadow::{DisabledReason, ShadowCache};

/// How long a lookup is cached, so that an array does not query the directory service for each
/// task.
pub(crate) const CACHE_TTL: DurationMs = DurationMs::from_secs(10);
const NOBODY_ID: u32 = 65_534;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub name: UserName,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: PathBuf,
    /// Whether acting as this account requires a change of credentials.
    pub needs_credential_switch: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum AccountError {
    #[error("this node has no account {0}")]
    Unknown(UserName),
    #[error("cannot look up the account {0}: {1}")]
    Lookup(UserName, Errno),
    #[error("{0} is not in the group {1} on this node")]
    NotInGroup(UserName, GroupName),
    #[error("this node's agent is not root, and cannot act as {0}")]
    NotRoot(UserName),
    #[error("this site runs jobs only as {0}")]
    SingleUser(UserName),
    #[error("{0} is root or a system account, and cannot run remote jobs")]
    SystemAccount(UserName),
    #[error("the account {0} {1}")]
    Disabled(UserName, DisabledReason),
}

impl AccountError {
    /// Returns what caused the failure to launch `job`.
    pub fn get_failure_source(&self, job: &Assignment) -> FailureSource {
        match self {
            // The owner of a remote job cannot unlock the account, and another site may run the job.
            Self::Disabled(..) if job.is_remote => FailureSource::Node,
            Self::Unknown(_) | Self::Lookup(..) | Self::NotRoot(_) => FailureSource::Node,
            Self::NotInGroup(..)
            | Self::SingleUser(_)
            | Self::SystemAccount(_)
            | Self::Disabled(..) => FailureSource::Job,
        }
    }
}

impl Account {
    fn look_up_by_name(name: &UserName, group: Option<&GroupName>) -> Result<Self, AccountError> {
        let to_error = |errno| AccountError::Lookup(name.clone(), errno);
        let user = User::from_name(name.as_str()).map_err(to_error)?;
        let user = user.ok_or_else(|| AccountError::Unknown(name.clone()))?;
        let is_root = geteuid().is_root();
        if !is_root && user.uid != geteuid() {
            return Err(AccountError::NotRoot(name.clone()));
        }
        let c_name = CString::new(name.as_str()).map_err(|_| to_error(Errno::EINVAL))?;
        let groups = getgrouplist(&c_name, user.gid).map_err(to_error)?;
        let gid = match group.filter(|_| is_root) {
            None => user.gid,
            Some(group) => {
                let group_entry = Group::from_name(group.as_str()).map_err(to_error)?;
                // A group without a name is identified by its numeric gid.
                let gid = group_entry.map(|entry| entry.gid).or(group
                    .as_str()
                    .parse::<u32>()
                    .ok()
                    .map(Into::into));
                gid.filter(|gid| groups.contains(gid))
                    .ok_or_else(|| AccountError::NotInGroup(name.clone(), group.clone()))?
            }
        };
        // A service account with a nologin shell may still run its own single-user site.
        let is_own_nologin_account = user.uid == geteuid()
            && ["nologin", "false"].iter().any(|shell_name| user.shell.ends_with(shell_name));
        Ok(Self {
            name: name.clone(),
            uid: user.uid.as_raw(),
            gid: gid.as_raw(),
            groups: groups.into_iter().map(Into::into).collect(),
            home: user.dir,
            shell: if user.shell.as_os_str().is_empty() || is_own_nologin_account {
                "/bin/sh".into()
            } else {
                user.shell
            },
            needs_credential_switch: is_root && (user.uid != geteuid() || gid != user.gid),
        })
    }

    /// Replaces the credentials with those of `nobody`. Has no effect unless this process is root.
    pub fn into_nobody(self) -> Self {
        if geteuid().is_root() {
            Self {
                uid: NOBODY_ID,
                gid: NOBODY_ID,
                groups: Vec::new(),
                needs_credential_switch: true,
                ..self
            }
        } else {
            self
        }
    }

    /// Permanently switches the calling thread to this account. The process must have no other
    /// thread.
    ///
    /// Uses raw system calls because it also runs between clone and exec, where libc's wrappers
    /// would change the credentials of the parent's threads.
    pub fn switch_credentials(&self) -> Result<(), Errno> {
        if !self.needs_credential_switch {
            return Ok(());
        }
        let (uid, gid, groups) = (self.uid, self.gid, &self.groups);
        // SAFETY: the only pointer passed is to `groups`, with its length.
        unsafe {
            Errno::result(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
            Errno::result(libc::syscall(libc::SYS_setresgid, gid, gid, gid))?;
            Errno::result(libc::syscall(libc::SYS_setresuid, uid, uid, uid))?;
            if uid != 0 && libc::syscall(libc::SYS_setuid, 0) == 0 {
                return Err(Errno::EPERM);
            }
        }
        Ok(())
    }
}

type CacheKey = (UserName, Option<GroupName>);

#[derive(Debug, Default)]
pub struct AccountCache {
    accounts: Mutex<HashMap<CacheKey, (TimestampMs, Arc<Account>)>>,
    shadow: ShadowCache,
}

impl AccountCache {
    /// Fails if the account `name` is locked or has expired. May block on a directory service.
    pub fn check_enabled(&self, name: &UserName) -> Result<(), AccountError> {
        self.shadow.check_enabled(name)
    }

    /// Returns the account `name`, with `group` as its primary group if set. May block on a
    /// directory service.
    pub fn find_account(
        &self,
        name: &UserName,
        group: Option<&GroupName>,
        config: &AgentConfig,
    ) -> Result<Arc<Account>, AccountError> {
        if let Some(single_user) =
            config.single_user.as_ref().filter(|single_user| *single_user != name)
        {
            return Err(AccountError::SingleUser(single_user.clone()));
        }
        let (key, now) = ((name.clone(), group.cloned()), clock::read_monotonic());
        if let Some((_, account)) =
            self.accounts.lock_ignoring_poison().get(&key).filter(|(expiry, _)| now < *expiry)
        {
            return Ok(account.clone());
        }
        let account = Arc::new(Account::look_up_by_name(name, group)?);
        self.accounts.lock_ignoring_poison().insert(key, (now + CACHE_TTL, account.clone()));
        Ok(account)
    }

    /// Returns the account that `job` runs as.
    pub fn find_job_account(
        &self,
        job: &Assignment,
        config: &AgentConfig,
    ) -> Result<Arc<Account>, AccountError> {
        match job.is_remote {
            // A remote job's group name is valid only at its origin.
            true => self.find_remote_job_account(&job.account, config),
            false => self.find_account(&job.account, job.spec.group.as_ref(), config),
        }
    }

    /// Like [`find_account`](Self::find_account), but rejects system accounts unless the site is
    /// single-user.
    pub fn find_remote_job_account(
        &self,
        name: &UserName,
        config: &AgentConfig,
    ) -> Result<Arc<Account>, AccountError> {
        let account = self.find_account(name, None, config)?;
        let min_uid = config.execution.first_user_uid.max(1);
        let is_system = account.uid < min_uid || account.uid == NOBODY_ID || account.gid == 0;
        if is_system && config.single_user.is_none() {
            return Err(AccountError::SystemAccount(name.clone()));
        }
        Ok(account)
    }
}
