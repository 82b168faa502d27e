//! The `[recovery]`, `[extensions]`, `[history]`, `[mail]` and `[kerberos]` tables.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de};

use super::ValidationError;
use crate::{DurationMs, Text, UserName};

/// Handling of unreachable and failing nodes.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RecoveryConfig {
    /// Fencing program and its arguments. Success confirms that the node is down. An empty list
    /// disables fencing.
    pub fence_command: Vec<String>,
    /// How long a node with jobs must be unreachable before it is fenced.
    pub fence_after: DurationMs,
    /// Number of jobs of one account that must fail on a node, and on no other, before the node
    /// enters cooldown.
    pub failures_to_drain: u32,
}

/// The per-user quota of `qextend`, for local users and for the owners of remote jobs.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ExtensionsConfig {
    pub uses: u32,
    pub cpu_hours: u64,
    pub period: DurationMs,
}

/// How the server sends the mail of `qsub -m`. Exactly one of `sendmail` and `smtp` is set.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MailConfig {
    pub sender: Text,
    /// Domain appended to addresses without an `@`.
    pub domain: Text,
    /// Path of the sendmail program.
    pub sendmail: Option<String>,
    /// The SMTP server's URL, such as `smtp://localhost:25`.
    pub smtp: Option<String>,
}

/// Enables Kerberos authentication for callers on any host.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KerberosConfig {
    /// Trusted realms. The principal `NAME@REALM` of one of them maps to the account `NAME`.
    pub realms: Vec<Text>,
    /// Maps principals to accounts explicitly, such as `"ann/admin@EXAMPLE.ORG" = "ann"`.
    #[serde(default)]
    pub accounts: BTreeMap<Text, UserName>,
}

/// Retention of finished jobs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct HistoryConfig {
    /// Retention period. `None` keeps finished jobs indefinitely.
    #[serde(deserialize_with = "deserialize_retention")]
    pub keep: Option<DurationMs>,
}

/// Deserializes a duration that ends in `w`, `d`, `h` or `s`. Deletion is irreversible, so `30` and
/// `"6m"` are rejected: they could be mistaken for days and months.
fn deserialize_retention<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<DurationMs>, D::Error> {
    let has_unit = |text: &String| text.trim().to_lowercase().ends_with(['w', 'd', 'h', 's']);
    let text = String::deserialize(deserializer).ok().filter(has_unit);
    let hint =
        "the retention period requires a unit of weeks, days, hours or seconds, as in \"400d\"";
    text.ok_or_else(|| de::Error::custom(hint))?.parse().map(Some).map_err(de::Error::custom)
}

impl Default for RecoveryConfig {
    fn default() -> Self {
        Self {
            fence_command: Vec::new(),
            fence_after: DurationMs::from_secs(300),
            failures_to_drain: 5,
        }
    }
}

impl Default for ExtensionsConfig {
    fn default() -> Self {
        Self { uses: 20, cpu_hours: 1440, period: DurationMs::from_secs(30 * 86_400) }
    }
}

impl RecoveryConfig {
    pub(super) fn validate_config(&self) -> Result<(), ValidationError> {
        if self.fence_command.first().is_some_and(|program| !program.starts_with('/')) {
            return Err(ValidationError::new(
                "fence_command",
                "the program needs an absolute path",
            ));
        }
        if self.fence_after == DurationMs::ZERO {
            return Err(ValidationError::new(
                "fence_after",
                "a value of 0 would fence healthy nodes",
            ));
        }
        if self.failures_to_drain == 0 {
            return Err(ValidationError::new("failures_to_drain", "the value must be at least 1"));
        }
        Ok(())
    }
}

impl MailConfig {
    pub(super) fn validate_config(&self) -> Result<(), ValidationError> {
        if !self.sender.contains('@') || self.sender.contains(char::is_control) {
            return Err(ValidationError::new(
                "sender",
                "expected an address such as \"hansa@example.org\"",
            ));
        }
        let is_smtp = |url: &str| url.starts_with("smtp://") || url.starts_with("smtps://");
        match (&self.sendmail, &self.smtp) {
            (Some(program), None) if !program.starts_with('/') => {
                Err(ValidationError::new("sendmail", "the program needs an absolute path"))
            }
            (None, Some(url)) if !is_smtp(url) => {
                Err(ValidationError::new("smtp", "expected a URL such as \"smtp://localhost:25\""))
            }
            (Some(_), Some(_)) | (None, None) => {
                Err(ValidationError::new("smtp", "set either smtp or sendmail"))
            }
            _ => Ok(()),
        }
    }
}

/// Why a Kerberos principal maps to no account.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PrincipalError {
    #[error("this site does not accept the realm of {0}")]
    UnknownRealm(String),
    #[error("{0} is not listed in [kerberos.accounts]")]
    NotListed(String),
}

impl KerberosConfig {
    /// Maps `principal` to an account. `root` and principals with an instance map only if listed in
    /// `accounts`.
    pub fn map_principal(&self, principal: &str) -> Result<UserName, PrincipalError> {
        if let Some(account) = self.accounts.get(principal) {
            return Ok(account.clone());
        }
        let (name, realm) = principal.rsplit_once('@').unwrap_or((principal, ""));
        if !self.realms.iter().any(|trusted_realm| trusted_realm == realm) {
            return Err(PrincipalError::UnknownRealm(principal.into()));
        }
        (name.parse().ok().filter(|_| name != "root"))
            .ok_or_else(|| PrincipalError::NotListed(principal.into()))
    }

    pub(super) fn validate_config(&self) -> Result<(), ValidationError> {
        if self.realms.is_empty() {
            return Err(ValidationError::new("realms", "the list must contain at least one realm"));
        }
        Ok(())
    }
}
