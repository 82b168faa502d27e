//! `pool` in `[[users.map]]`: local accounts that are each leased to one remote user at a time.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{Policy, ValidationError};
use crate::{Text, UserId, UserName, ValueError};

const MAX_POOL_SIZE: usize = 10_000;

/// A non-empty set of accounts, written as a list of names and ranges such as `grid[001-100]`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Vec<Text>")]
pub struct AccountPool {
    accounts: BTreeSet<UserName>,
}

impl AccountPool {
    pub fn accounts(&self) -> &BTreeSet<UserName> {
        &self.accounts
    }
}

impl TryFrom<Vec<Text>> for AccountPool {
    type Error = ValueError;

    fn try_from(entries: Vec<Text>) -> Result<Self, ValueError> {
        let mut accounts = BTreeSet::new();
        for entry in &entries {
            for account in expand_pool_entry(entry)? {
                if !accounts.insert(account.clone()) {
                    return Err(build_entry_error(entry, format!("{account} is listed twice")));
                }
                if accounts.len() > MAX_POOL_SIZE {
                    let cause = format!("a pool has at most {MAX_POOL_SIZE} accounts");
                    return Err(build_entry_error(entry, cause));
                }
            }
        }
        if accounts.is_empty() {
            return Err(ValueError::new("pool", "[]", "list at least one account"));
        }
        Ok(Self { accounts })
    }
}

fn build_entry_error(entry: &str, cause: impl Into<String>) -> ValueError {
    ValueError::new("pool entry", entry, cause)
}

/// Expands `NAME` or `PREFIX[FIRST-LAST]SUFFIX`. Numbers are zero-padded to the width of `FIRST`.
/// A range is truncated one account beyond `MAX_POOL_SIZE`.
fn expand_pool_entry(entry: &str) -> Result<Vec<UserName>, ValueError> {
    let Some((prefix, rest)) = entry.split_once('[') else { return Ok(vec![entry.parse()?]) };
    let to_error = || build_entry_error(entry, "write an ascending range as in grid[001-100]");
    let (range, suffix) = rest.split_once(']').ok_or_else(to_error)?;
    let (first, last) = range.split_once('-').ok_or_else(to_error)?;
    let width = first.len();
    match (first.parse::<u32>(), last.parse::<u32>()) {
        (Ok(first), Ok(last)) if first <= last && width <= crate::limits::MAX_NAME_BYTES => {
            let numbers = (first..=last).take(MAX_POOL_SIZE + 1);
            numbers.map(|number| format!("{prefix}{number:0width$}{suffix}").parse()).collect()
        }
        _ => Err(to_error()),
    }
}

impl Policy {
    /// Returns the pool of the first mapping rule that matches `remote_user`, if that rule has one.
    pub fn find_account_pool(&self, remote_user: &UserId) -> Option<&AccountPool> {
        self.users.find_mapping(remote_user)?.pool.as_ref()
    }

    pub fn iter_pool_accounts(&self) -> impl Iterator<Item = &UserName> {
        self.users.map.iter().flat_map(|rule| &rule.pool).flat_map(AccountPool::accounts)
    }

    pub fn has_account_pools(&self) -> bool {
        self.iter_pool_accounts().next().is_some()
    }

    pub fn is_pool_account(&self, account: &UserName) -> bool {
        let mut pools = self.users.map.iter().flat_map(|rule| &rule.pool);
        pools.any(|pool| pool.accounts.contains(account))
    }

    /// Rejects a pool account that has any other use, since the cleanup deletes its files.
    pub(super) fn check_account_pools(&self) -> Result<(), ValidationError> {
        for (index, rule) in self.users.map.iter().enumerate() {
            for account in rule.pool.iter().flat_map(AccountPool::accounts) {
                if let Some(other_use) = self.find_other_account_use(account, index) {
                    let cause = format!("{account} is {other_use}, and cannot be a pool account");
                    let error = ValidationError::new("pool", cause);
                    return Err(error.with_parent_key(index).with_parent_key("map"));
                }
            }
        }
        Ok(())
    }

    /// Describes a use of `account` other than in the pool of the rule at `rule_index`.
    fn find_other_account_use(&self, account: &UserName, rule_index: usize) -> Option<&str> {
        let users = &self.users;
        let mut other_rules = users.map.iter().enumerate().filter(|entry| entry.0 != rule_index);
        let mut kerberos_accounts = self.kerberos.iter().flat_map(|table| table.accounts.values());
        if users.single_user.as_ref() == Some(account) {
            Some("the site's single user")
        } else if users.operators.lists_account(account) {
            Some("an operator")
        } else if users.monitors.lists_account(account) {
            Some("a monitor")
        } else if other_rules.any(|(_, rule)| rule.lists_target(account)) {
            Some("the target of another rule")
        } else if kerberos_accounts.any(|mapped| mapped == account) {
            Some("the account of a Kerberos principal")
        } else {
            None
        }
    }
}
