//! The fallback policy of a site whose stored policy this release cannot parse.

use serde::Deserialize;

use super::{Acl, Policy, PolicySource, UsersConfig};
use crate::UserName;

/// The keys that define the operators. All other keys are ignored, including unknown ones.
#[derive(Default, Deserialize)]
#[serde(default)]
struct OperatorKeys {
    users: OperatorUsersTable,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OperatorUsersTable {
    single_user: Option<UserName>,
    operators: Acl,
}

impl Policy {
    /// Builds a policy with no queues and no user mappings. It allows only users who can apply a
    /// new policy: the operators listed in `source`, or only root if those keys cannot be parsed.
    pub fn build_lockdown_policy(source: &PolicySource) -> Self {
        let keys: OperatorKeys = toml::from_str(source.get_text_without_bom()).unwrap_or_default();
        let OperatorUsersTable { single_user, operators } = keys.users;
        let users =
            UsersConfig { single_user, operators, allow: Acl::default(), ..UsersConfig::default() };
        Self { users, ..Self::default() }
    }
}
