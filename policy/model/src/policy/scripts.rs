//! `[scripts]`: the Luau verifier and scheduler scripts, and the time windows in which each
//! scheduler is active.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::ValidationError;
use crate::{ByteSize, DurationMs, Text};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ScriptsConfig {
    /// Path of the script that verifies each job after the built-in rules.
    pub verifier: Option<String>,
    /// Path of the script that orders jobs and selects nodes outside all `shifts`.
    pub scheduler: Option<String>,
    /// Time windows. The first one that contains the current time overrides `scheduler`.
    pub shifts: Vec<SchedulerWindow>,
    /// IANA name of the time zone of `shifts`.
    pub time_zone: Text,
    /// Experimental scheduler scripts, selected per job with `-l scheduler=NAME`.
    pub trials: BTreeMap<Text, String>,
    /// Maximum number of function calls and loop iterations in one script invocation.
    pub max_steps: u64,
    pub max_memory: ByteSize,
}

/// `[[scripts.shifts]]`: a time window. If `until` is not after `from`, the window ends on the next
/// day.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SchedulerWindow {
    /// Weekdays on which the window starts. An empty list means every day.
    #[serde(default)]
    pub days: Vec<Weekday>,
    #[serde(default)]
    pub from: TimeOfDay,
    #[serde(default)]
    pub until: TimeOfDay,
    /// Path of the scheduler script. `None` selects the built-in order.
    pub scheduler: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Weekday {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

/// `HH:MM` or `HH:MM:SS`, as the time since midnight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct TimeOfDay(pub DurationMs);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a time of day such as \"18:30\"")]
pub struct TimeOfDayError(String);

impl TryFrom<String> for TimeOfDay {
    type Error = TimeOfDayError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let fields: Result<Vec<u64>, _> = text.trim().split(':').map(str::parse).collect();
        let seconds = match fields.as_deref() {
            Ok([24, 0]) => 0,
            Ok(&[hour @ ..24, minute @ ..60]) => hour * 3600 + minute * 60,
            Ok(&[hour @ ..24, minute @ ..60, second @ ..60]) => hour * 3600 + minute * 60 + second,
            _ => return Err(TimeOfDayError(text)),
        };
        Ok(Self(DurationMs::from_secs(seconds)))
    }
}

impl Default for ScriptsConfig {
    fn default() -> Self {
        Self {
            verifier: None,
            scheduler: None,
            shifts: Vec::new(),
            time_zone: "UTC".into(),
            trials: BTreeMap::new(),
            max_steps: 100_000,
            max_memory: ByteSize::from_mib(16),
        }
    }
}

/// A script path and the policy key that references it.
pub struct ScriptReference<'a> {
    pub path: &'a str,
    pub is_verifier: bool,
    keys: Vec<String>,
}

impl ScriptReference<'_> {
    pub fn build_error(&self, cause: impl Into<String>) -> ValidationError {
        ValidationError { keys: self.keys.clone(), cause: cause.into() }.with_parent_key("scripts")
    }
}

impl ScriptsConfig {
    pub fn iter_references(&self) -> impl Iterator<Item = ScriptReference<'_>> {
        let verifier = self.verifier.iter().map(|path| (path, vec!["verifier".into()]));
        let default_scheduler = self.scheduler.iter().map(|path| (path, vec!["scheduler".into()]));
        let shifts = self.shifts.iter().enumerate().filter_map(|(index, shift)| {
            let keys = vec!["shifts".into(), index.to_string(), "scheduler".into()];
            Some((shift.scheduler.as_ref()?, keys))
        });
        let trials =
            self.trials.iter().map(|(name, path)| (path, vec!["trials".into(), name.to_string()]));
        verifier.chain(default_scheduler).chain(shifts).chain(trials).map(
            |(path, keys): (_, Vec<String>)| ScriptReference {
                path,
                is_verifier: keys == ["verifier"],
                keys,
            },
        )
    }

    pub(super) fn validate_config(&self) -> Result<(), ValidationError> {
        if !(1..=100_000_000).contains(&self.max_steps) {
            return Err(ValidationError::new("max_steps", "use a number from 1 to 100000000"));
        }
        if !(ByteSize::from_mib(1)..=ByteSize::from_mib(1024)).contains(&self.max_memory) {
            return Err(ValidationError::new("max_memory", "use a size from 1mb to 1gb"));
        }
        Ok(())
    }
}
