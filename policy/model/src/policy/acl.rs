//! Access control lists, such as `["alice", "group:staff", "*@brno", "principal:*@EXAMPLE.ORG",
//! "!bob"]`.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{Caller, GroupName, SiteName, Text, UserId, UserName, ValueError};

/// Allows subjects that match an entry, unless they also match an entry that starts with `!`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Acl {
    allowed: Vec<AclEntry>,
    denied: Vec<AclEntry>,
}

/// The identity that is matched against an [`Acl`].
#[derive(Clone, Copy, Debug, Default)]
pub struct AclSubject<'a> {
    /// The local account; for a remote user, the mapped account.
    pub account: Option<&'a UserName>,
    /// The grid-wide user id.
    pub id: Option<&'a UserId>,
    /// Local groups. Empty for a remote user, because the origin's groups do not apply at this
    /// site.
    pub groups: &'a [GroupName],
    pub principal: Option<&'a str>,
}

impl<'a> From<&'a Caller> for AclSubject<'a> {
    fn from(caller: &'a Caller) -> Self {
        let principal = caller.principal.as_deref();
        Self { account: Some(&caller.name), id: None, groups: &caller.groups, principal }
    }
}

/// One ACL entry. A `None` field represents `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
enum AclEntry {
    Anyone,
    Account(UserName),
    Group(GroupName),
    GridUser { name: Option<UserName>, site: Option<SiteName> },
    Principal { name: Option<Text>, realm: Text },
}

impl Acl {
    pub fn new_allow_all() -> Self {
        Self { allowed: vec![AclEntry::Anyone], denied: Vec::new() }
    }

    pub fn allows_subject<'a>(&self, subject: impl Into<AclSubject<'a>>) -> bool {
        let subject = subject.into();
        let is_match = |entry: &AclEntry| entry.matches_subject(subject);
        self.allowed.iter().any(is_match) && !self.denied.iter().any(is_match)
    }

    /// Whether an allowed entry names the local `account` itself.
    pub(super) fn lists_account(&self, account: &UserName) -> bool {
        self.allowed.iter().any(|entry| matches!(entry, AclEntry::Account(name) if name == account))
    }

    pub(super) fn has_only_grid_users(&self) -> bool {
        self.iter_entries().all(|entry| matches!(entry, AclEntry::GridUser { .. }))
    }

    /// Iterates over the `name` of each allowed `name@site` entry.
    pub(super) fn iter_grid_user_names(&self) -> impl Iterator<Item = &UserName> {
        self.allowed.iter().filter_map(|entry| match entry {
            AclEntry::GridUser { name, .. } => name.as_ref(),
            _ => None,
        })
    }

    fn iter_entries(&self) -> impl Iterator<Item = &AclEntry> {
        self.allowed.iter().chain(&self.denied)
    }

    /// Parses `entries` in policy file syntax.
    pub fn parse<'a>(entries: impl IntoIterator<Item = &'a str>) -> Result<Self, ValueError> {
        let mut acl = Self::default();
        let mut last_entry = "";
        for entry in entries {
            last_entry = entry.trim();
            match last_entry.strip_prefix('!') {
                Some(denied) => acl.denied.push(denied.parse()?),
                None => acl.allowed.push(last_entry.parse()?),
            }
        }
        if acl.allowed.is_empty() && !acl.denied.is_empty() {
            let cause =
                "a list with only negated entries allows no user; add \"*\" for everyone else";
            return Err(ValueError::new("list of users", last_entry, cause));
        }
        Ok(acl)
    }
}

impl AclEntry {
    fn matches_subject(&self, subject: AclSubject) -> bool {
        match self {
            Self::Anyone => true,
            Self::Account(name) => subject.account == Some(name),
            Self::Group(group) => subject.groups.contains(group),
            Self::GridUser { name, site } => subject.id.is_some_and(|id| {
                name.iter().all(|name| *name == id.name) && site.iter().all(|site| *site == id.site)
            }),
            Self::Principal { name, realm } => {
                let parts = subject.principal.and_then(|principal| principal.rsplit_once('@'));
                parts.is_some_and(|parts| {
                    realm == parts.1 && name.iter().all(|expected_name| expected_name == parts.0)
                })
            }
        }
    }
}

impl FromStr for AclEntry {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        fn filter_wildcard(text: &str) -> Option<&str> {
            (text != "*").then_some(text)
        }
        let build_error = |cause| ValueError::new("entry in a list of users", text, cause);
        match (text.split_once(':'), text.split_once('@')) {
            (Some(("group", group)), _) => group.parse().map(Self::Group),
            (Some(("principal", principal)), _) => match principal.rsplit_once('@') {
                Some((name, realm)) if !name.is_empty() && !["", "*"].contains(&realm) => {
                    let name = filter_wildcard(name).map(Text::from);
                    Ok(Self::Principal { name, realm: realm.into() })
                }
                _ => Err(build_error("expected principal:NAME@REALM")),
            },
            (Some(_), _) => {
                Err(build_error("expected USER, USER@SITE, group:NAME or principal:NAME@REALM"))
            }
            (None, Some((name, site))) => Ok(Self::GridUser {
                name: filter_wildcard(name).map(str::parse).transpose()?,
                site: filter_wildcard(site).map(str::parse).transpose()?,
            }),
            (None, None) if text == "*" => Ok(Self::Anyone),
            (None, None) => text.parse().map(Self::Account),
        }
    }
}

impl<'de> Deserialize<'de> for Acl {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AclVisitor;

        impl<'de> Visitor<'de> for AclVisitor {
            type Value = Acl;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of users such as [\"alice\", \"group:staff\"]")
            }

            fn visit_str<E: de::Error>(self, entry: &str) -> Result<Acl, E> {
                Acl::parse([entry]).map_err(E::custom)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Acl, A::Error> {
                let entries =
                    Vec::<Text>::deserialize(de::value::SeqAccessDeserializer::new(list))?;
                Acl::parse(entries.iter().map(Text::as_str)).map_err(de::Error::custom)
            }
        }

        deserializer.deserialize_any(AclVisitor)
    }
}
