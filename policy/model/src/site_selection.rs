//! `-l site=`: the sites that may run a job.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{SiteName, ValueError};

/// The sites that a job's owner has selected or excluded. The default allows every site.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteSelection {
    /// Whether only `names` may run the job. If false, every site except `names` may.
    pub is_allowlist: bool,
    pub names: BTreeSet<SiteName>,
}

impl SiteSelection {
    pub fn from_site(site: SiteName) -> Self {
        Self { is_allowlist: true, names: [site].into() }
    }

    pub fn allows_site(&self, site: &SiteName) -> bool {
        self.names.contains(site) == self.is_allowlist
    }

    /// Returns the value of `-l site=`, or `None` if every site is allowed.
    pub fn format_option(&self) -> Option<String> {
        (*self != Self::default()).then(|| self.to_string())
    }
}

impl FromStr for SiteSelection {
    type Err = ValueError;

    /// Parses `a,b` or `^a,^b`. An empty `text` allows every site.
    fn from_str(text: &str) -> Result<Self, ValueError> {
        let text = text.trim();
        if text.is_empty() {
            return Ok(Self::default());
        }
        let mut selection = Self { is_allowlist: !text.starts_with('^'), names: BTreeSet::new() };
        for item in text.split(',').map(str::trim) {
            if item.starts_with('^') == selection.is_allowlist {
                let cause = "write either allowed sites, as in a,b, or excluded sites, as in ^a,^b";
                return Err(ValueError::new("site list", text, cause));
            }
            selection.names.insert(item.strip_prefix('^').unwrap_or(item).parse()?);
        }
        Ok(selection)
    }
}

impl fmt::Display for SiteSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.is_allowlist { "" } else { "^" };
        let items: Vec<_> = self.names.iter().map(|name| format!("{prefix}{name}")).collect();
        f.write_str(&items.join(","))
    }
}
