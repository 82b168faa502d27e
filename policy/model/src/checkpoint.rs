//! Job checkpoint options, which let a later attempt restart from saved state.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{DurationMs, JobId, JobSpec, Text, ValueError};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointSpec {
    /// Signal on which the job checkpoints itself, without the `SIG` prefix. `None` uses the site's
    /// checkpoint commands.
    pub signal: Option<Text>,
    pub interval: CheckpointInterval,
}

/// Interval of periodic checkpoints, after which the job continues. A `None` duration selects the
/// site's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CheckpointInterval {
    /// The job is checkpointed only when it is held or preempted.
    #[default]
    Never,
    Walltime(Option<DurationMs>),
    CpuTime(Option<DurationMs>),
}

impl CheckpointSpec {
    pub const ALLOWED_SIGNALS: [&str; 8] =
        ["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "XCPU"];

    /// Parses a name from [`Self::ALLOWED_SIGNALS`], case-insensitively and with an optional `SIG`
    /// prefix.
    pub fn parse_signal(text: &str) -> Result<Text, ValueError> {
        let upper = text.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let build_error = || {
            let cause = format!("use one of {}", Self::ALLOWED_SIGNALS.join(", "));
            ValueError::new("checkpoint signal", text, cause)
        };
        Self::ALLOWED_SIGNALS.contains(&name).then(|| name.into()).ok_or_else(build_error)
    }
}

/// Parses the value of `qsub -c` in OpenPBS or Torque syntax.
impl FromStr for CheckpointInterval {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let build_error = || {
            let hint = "expected n, s, w, c, w=MINUTES or c=MINUTES";
            ValueError::new("kind of checkpoint", text, hint)
        };
        let parse_interval = |text: &str| {
            let minutes = text.parse().map(|count| DurationMs::from_secs(60).saturating_mul(count));
            let duration = minutes.or_else(|_| text.parse::<DurationMs>()).ok();
            duration
                .filter(|duration| *duration > DurationMs::ZERO)
                .map(Some)
                .ok_or_else(build_error)
        };
        let mut interval = Self::Never;
        for item in text.to_ascii_lowercase().split(',').map(str::trim) {
            interval = match (item.split_once('='), item) {
                (Some(("w" | "interval", length)), _) => Self::Walltime(parse_interval(length)?),
                (Some(("c", length)), _) => Self::CpuTime(parse_interval(length)?),
                (_, "w" | "periodic") if interval == Self::Never => Self::Walltime(None),
                (_, "c") => Self::CpuTime(None),
                (_, "s" | "enabled" | "shutdown" | "w" | "periodic") => interval,
                _ => return Err(build_error()),
            };
        }
        Ok(interval)
    }
}

impl fmt::Display for CheckpointInterval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (letter, interval) = match *self {
            Self::Never => ('s', None),
            Self::Walltime(interval) => ('w', interval),
            Self::CpuTime(interval) => ('c', interval),
        };
        match interval {
            None => write!(f, "{letter}"),
            Some(duration) if duration.0 % 60_000 == 0 => {
                write!(f, "{letter}={}", duration.as_secs() / 60)
            }
            Some(duration) => write!(f, "{letter}={duration}"),
        }
    }
}

impl JobSpec {
    /// Returns the job's checkpoint directory at the origin, or `None` if the job has no checkpoint
    /// options.
    pub fn get_checkpoint_path(&self, id: &JobId) -> Option<String> {
        self.checkpoint.as_ref()?;
        let directory = self.files.submit_dir.trim_end_matches('/');
        let task = id.kind.get_task_index().map(|index| format!("_{index}")).unwrap_or_default();
        Some(format!("{directory}/{}{task}.{}.CK", id.number, id.site))
    }

    /// Whether the job may need a stage-in before it starts, for declared files or for its
    /// checkpoint.
    pub fn has_stage_in(&self) -> bool {
        !self.files.stage_in.is_empty() || (self.checkpoint.is_some() && self.files.is_portable())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn openpbs_and_torque_intervals_parse_and_format_as_openpbs() {
        for (input, expected) in [
            ("s", "s"),
            ("enabled,shutdown", "s"),
            ("W=15", "w=15"),
            ("c", "c"),
            ("c=2h", "c=120"),
            ("w=00:00:30", "w=00:00:30"),
            ("interval=5,periodic", "w=5"),
            ("periodic", "w"),
        ] {
            assert_eq!(
                input.parse::<CheckpointInterval>().map(|interval| interval.to_string()).as_deref(),
                Ok(expected)
            );
        }
        for invalid in ["", "w=0", "w=", "w=-1", "depth=2", "x"] {
            assert!(invalid.parse::<CheckpointInterval>().is_err(), "{invalid:?}");
        }
    }
}
