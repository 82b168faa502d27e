//! The policy of every replayed site.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use hansa_model::policy::PolicySource;
use hansa_verifier::Verifier;
use toml::{Table, Value, toml};

use crate::ReplayError;
use crate::swf::parse_name;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PolicyChoice {
    /// The default scheduling settings of a policy file.
    Default,
    Fcfs,
    Easy,
    Conservative,
    File(PathBuf),
}

impl FromStr for PolicyChoice {
    type Err = ReplayError;

    fn from_str(text: &str) -> Result<Self, ReplayError> {
        let named = [Self::Default, Self::Fcfs, Self::Easy, Self::Conservative];
        let named = named.into_iter().find(|choice| choice.to_string().eq_ignore_ascii_case(text));
        let file = || Some(PathBuf::from(text)).filter(|path| path.exists()).map(Self::File);
        named.or_else(file).ok_or_else(|| ReplayError::UnknownPolicy(text.into()))
    }
}

impl fmt::Display for PolicyChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Fcfs => f.write_str("fcfs"),
            Self::Easy => f.write_str("easy"),
            Self::Conservative => f.write_str("conservative"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

impl PolicyChoice {
    pub(crate) fn load_source(&self) -> Result<PolicySource, ReplayError> {
        let build_arrival_order_policy =
            |backfill: &str| toml! { scheduling = { order = "arrival", backfill = backfill } };
        let (mut table, scripts) = match self {
            Self::Default => Default::default(),
            Self::Fcfs => (build_arrival_order_policy("none"), Default::default()),
            Self::Easy => (build_arrival_order_policy("easy"), Default::default()),
            Self::Conservative => (build_arrival_order_policy("conservative"), Default::default()),
            Self::File(path) => {
                let to_policy_error =
                    |cause: &dyn fmt::Display| ReplayError::Policy(format!("{self}: {cause}"));
                let source = hansa_verifier::load_policy(path)
                    .map_err(|error| ReplayError::Policy(error.to_string()))?;
                Verifier::new(parse_name("replay"), &source)
                    .map_err(|error| to_policy_error(&error))?;
                let table = source.text.trim_start_matches('\u{feff}').parse::<Table>();
                (table.map_err(|error| to_policy_error(&error))?, source.scripts)
            }
        };
        adapt_policy(&mut table);
        Ok(PolicySource { text: table.to_string(), scripts })
    }
}

/// Replaces the settings of `policy` that require real hosts and accounts.
fn adapt_policy(policy: &mut Table) {
    policy.extend(toml! {
        execution = { kill_grace = 0 }
        users = { map = [{ from = "*@*", to = "{name}" }] }
    });
    policy.retain(|key, _| !matches!(key, "mail" | "kerberos"));
    if !policy.contains_key("queues") {
        policy.extend(toml! {
            default_queue = "grid"
            queues = { grid = { kind = "global" } }
        });
    }
    let resources = policy.get_mut("resources").and_then(Value::as_table_mut).into_iter().flatten();
    for resource in resources.filter_map(|(_, resource)| resource.as_table_mut()) {
        if resource.remove("probe").is_some() {
            resource.entry("total").or_insert(Value::Integer(i64::MAX));
        }
    }
}
