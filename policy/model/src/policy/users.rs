//! `[users]`: site access, roles, and the mapping of remote users to local accounts.

use std::num::{NonZeroU32, NonZeroU64};

use serde::Deserialize;

use super::{AccountPool, Acl, AclSubject, Policy, ValidationError};
use crate::{Caller, CallerScope, Role, Text, UserId, UserName};

/// System account names used by Linux distributions. The agent also checks the uid of a remote
/// job's account.
const SYSTEM_ACCOUNTS: &str = "root toor daemon bin sys adm sync games man lp mail news uucp proxy \
    www-data backup list irc gnats nobody nfsnobody operator halt shutdown ftp sshd dbus messagebus \
    polkitd syslog rpc rpcuser statd chrony ntp postfix postgres mysql apache nginx munge slurm hansa";

/// Placeholder in a mapping's `to` for the remote user's name at the origin.
const NAME_PLACEHOLDER: &str = "{name}";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct UsersConfig {
    /// The only account that may use the site. That account is also the site's operator.
    pub single_user: Option<UserName>,
    /// Users who may access the site, in addition to operators and monitors.
    pub allow: Acl,
    pub operators: Acl,
    pub monitors: Acl,
    /// Mapping rules for remote users. The first matching rule applies.
    pub map: Vec<UserMapping>,
    /// The maximum number of unfinished jobs of each user. An array counts once.
    pub max_queued_jobs: Option<NonZeroU64>,
    /// The maximum number of requests per second from each user.
    pub max_request_rate: Option<NonZeroU32>,
}

/// `[[users.map]]`: maps remote users to a local account, or to a pool of accounts.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserMapping {
    pub from: Acl,
    /// The local account name. `{name}` is replaced by the user's name at the origin.
    pub to: Option<Text>,
    /// The accounts of which each remote user leases one. A rule has either `to` or `pool`.
    pub pool: Option<AccountPool>,
}

impl UserMapping {
    /// Whether the rule maps to `account` by any means other than a wildcard in `from`.
    pub(super) fn lists_target(&self, account: &UserName) -> bool {
        let is_target = |to: &Text| {
            let mut names = self.from.iter_grid_user_names();
            to == account.as_str()
                || names.any(|name| to.replace(NAME_PLACEHOLDER, name.as_str()) == account.as_str())
        };
        self.to.as_ref().is_some_and(is_target)
            || self.pool.as_ref().is_some_and(|pool| pool.accounts().contains(account))
    }
}

impl Default for UsersConfig {
    fn default() -> Self {
        Self {
            single_user: None,
            allow: Acl::new_allow_all(),
            operators: Acl::default(),
            monitors: Acl::default(),
            map: Vec::new(),
            max_queued_jobs: None,
            max_request_rate: None,
        }
    }
}

impl Policy {
    /// Returns the role of `caller`, or `None` if the caller has no access to this site.
    pub fn get_role(&self, caller: &Caller) -> Option<Role> {
        let role = self.get_account_role(caller)?;
        Some(if caller.scope == CallerScope::Full { role } else { Role::User })
    }

    /// Returns the role that `caller` would have in [`CallerScope::Full`].
    pub fn get_account_role(&self, caller: &Caller) -> Option<Role> {
        let users = &self.users;
        if let Some(single_user) = &users.single_user {
            return (caller.name == *single_user).then_some(Role::Operator);
        }
        // The Kerberos principal root@REALM is not the local root account.
        let is_root = caller.name.as_str() == "root" && caller.principal.is_none();
        if self.is_pool_account(&caller.name) {
            // A wildcard or a group may match a pool account, which only remote users use.
            users.allow.allows_subject(caller).then_some(Role::User)
        } else if is_root || users.operators.allows_subject(caller) {
            Some(Role::Operator)
        } else if users.monitors.allows_subject(caller) {
            Some(Role::Monitor)
        } else {
            users.allow.allows_subject(caller).then_some(Role::User)
        }
    }

    /// Returns the local account that runs the jobs of `remote_user`, or `None` if no valid mapping
    /// applies or the user maps to a pool.
    pub fn map_remote_user(&self, remote_user: &UserId) -> Option<UserName> {
        let to = self.users.find_mapping(remote_user)?.to.as_ref()?;
        let account = to.replace(NAME_PLACEHOLDER, remote_user.name.as_str()).parse().ok()?;
        let is_valid = self.users.check_mapping_target(&account).is_ok();
        (is_valid && !self.is_pool_account(&account)).then_some(account)
    }
}

/// Why remote jobs may not run under a local account.
#[derive(Debug, thiserror::Error)]
enum AccountMappingError {
    #[error("this site serves only {single_user}, not {account}")]
    SingleUser { single_user: UserName, account: UserName },
    #[error("{0} is a system account, which remote jobs may not use")]
    SystemAccount(UserName),
}

impl UsersConfig {
    pub(super) fn find_mapping(&self, remote_user: &UserId) -> Option<&UserMapping> {
        let subject = AclSubject { id: Some(remote_user), ..AclSubject::default() };
        self.map.iter().find(|rule| rule.from.allows_subject(subject))
    }

    fn check_mapping_target(&self, account: &UserName) -> Result<(), AccountMappingError> {
        match &self.single_user {
            Some(single_user) if single_user == account => Ok(()),
            Some(single_user) => Err(AccountMappingError::SingleUser {
                single_user: single_user.clone(),
                account: account.clone(),
            }),
            None if is_system_account(account) => {
                Err(AccountMappingError::SystemAccount(account.clone()))
            }
            None => Ok(()),
        }
    }

    pub(super) fn validate_config(&self) -> Result<(), ValidationError> {
        if self.single_user.is_some() {
            let defaults = Self::default();
            let lists = [
                ("allow", &self.allow, &defaults.allow),
                ("operators", &self.operators, &defaults.operators),
                ("monitors", &self.monitors, &defaults.monitors),
            ];
            if let Some((key, ..)) = lists.iter().find(|(_, list, default)| list != default) {
                return Err(ValidationError::new(
                    key,
                    "the key has no effect with single_user; remove one",
                ));
            }
        }
        for (index, rule) in self.map.iter().enumerate() {
            self.check_mapping(rule)
                .map_err(|error| error.with_parent_key(index).with_parent_key("map"))?;
        }
        Ok(())
    }

    fn check_mapping(&self, rule: &UserMapping) -> Result<(), ValidationError> {
        if !rule.from.has_only_grid_users() {
            return Err(ValidationError::new(
                "from",
                "write each entry as USER@SITE; either may be *",
            ));
        }
        let to = match (&rule.to, &rule.pool) {
            (Some(to), None) => to,
            (None, Some(pool)) => {
                let mut accounts = pool.accounts().iter();
                let result = accounts.try_for_each(|account| self.check_mapping_target(account));
                return result.map_err(|error| ValidationError::new("pool", error.to_string()));
            }
            _ => return Err(ValidationError::new("from", "the rule needs either to or pool")),
        };
        let expand_account = |name: &str| {
            let account = to.replace(NAME_PLACEHOLDER, name).parse::<UserName>();
            account.map_err(|error| ValidationError::new("to", error.to_string()))
        };
        let check_target = |name| {
            self.check_mapping_target(&expand_account(name)?)
                .map_err(|error| ValidationError::new("to", error.to_string()))
        };
        if !to.contains(NAME_PLACEHOLDER) {
            return check_target("");
        }
        expand_account("name")?;
        for name in rule.from.iter_grid_user_names() {
            check_target(name.as_str())?;
        }
        Ok(())
    }
}

/// Whether `account` has the name of root or of a common system account.
pub fn is_system_account(account: &UserName) -> bool {
    let name = account.as_str().to_ascii_lowercase();
    // Some tools read an all-digit name as a uid.
    let is_uid = name.bytes().all(|byte| byte.is_ascii_digit());
    is_uid
        || name.starts_with('_')
        || name.starts_with("systemd-")
        || SYSTEM_ACCOUNTS.split(' ').any(|system| system == name)
}
