//! Ids of users, jobs, attempts, claims and launches.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{JobNumber, SiteName, TimestampMs, UserName, ValueError};

/// Identifies one installation or restore of a site, so that stale messages are not accepted as
/// current.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u64);

impl Epoch {
    pub fn new(now: TimestampMs, random: u32) -> Self {
        Self(now.0.unsigned_abs() << 20 | u64::from(random >> 12))
    }
}

/// A grid-wide user id, `name@site`. It is trusted only when sent by `site`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UserId {
    pub name: UserName,
    pub site: SiteName,
}

impl fmt::Display for UserId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.site)
    }
}

/// Whether a job id refers to a single job, an array or one task of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum JobIdKind {
    /// `123`
    Job,
    /// `123[]`
    Array,
    /// `123[4]`
    Task(u32),
}

impl JobIdKind {
    pub fn get_task_index(self) -> Option<u32> {
        match self {
            Self::Task(index) => Some(index),
            Self::Job | Self::Array => None,
        }
    }
}

impl fmt::Display for JobIdKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job => Ok(()),
            Self::Array => f.write_str("[]"),
            Self::Task(index) => write!(f, "[{index}]"),
        }
    }
}

/// The grid-wide id of a job, which is the same at every site.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId {
    /// The origin site.
    pub site: SiteName,
    pub number: JobNumber,
    pub kind: JobIdKind,
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}.{}", self.number, self.kind, self.site)
    }
}

/// A job id as entered by users: `123`, `123[].site` or `123[4]@site`. A plain number also matches
/// an array.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobRef {
    /// `None` means the site that receives the request.
    pub site: Option<SiteName>,
    pub number: JobNumber,
    pub kind: JobIdKind,
}

impl JobRef {
    pub fn to_job_id(&self, local_site: &SiteName) -> JobId {
        let site = self.site.as_ref().unwrap_or(local_site).clone();
        JobId { site, number: self.number, kind: self.kind }
    }
}

impl From<JobId> for JobRef {
    fn from(id: JobId) -> Self {
        Self { site: Some(id.site), number: id.number, kind: id.kind }
    }
}

impl FromStr for JobRef {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let build_error = || {
            ValueError::new("job id", text, "expected a form such as 123, 123.site or 123[4].site")
        };
        // `@server` selects the server to query. Any site can answer, so it is used only as the
        // default origin.
        let (id, server) = split_optional_suffix(text, '@');
        let (id, origin) = split_optional_suffix(id, '.');
        let (number, kind) = match split_optional_suffix(id, '[') {
            (number, None) => (number, JobIdKind::Job),
            (number, Some("]")) => (number, JobIdKind::Array),
            (number, Some(index)) => {
                let index = index.strip_suffix(']').and_then(|index| index.parse().ok());
                (number, JobIdKind::Task(index.ok_or_else(build_error)?))
            }
        };
        let site = origin.or(server).map(str::parse).transpose().map_err(|_| build_error())?;
        Ok(Self { site, number: number.parse().map_err(|_| build_error())?, kind })
    }
}

fn split_optional_suffix(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(head, tail)| (head, Some(tail)))
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.number, self.kind)?;
        if let Some(site) = &self.site {
            write!(f, ".{site}")?;
        }
        Ok(())
    }
}

/// Identifies one execution attempt of a job or task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub job: JobId,
    /// The origin's epoch when it granted the attempt.
    pub epoch: Epoch,
    /// Sequence number of the origin's grant.
    pub serial: u64,
}

impl AttemptId {
    /// Returns a key that orders all attempts of one origin, across jobs.
    pub fn get_sort_key(&self) -> (Epoch, u64) {
        (self.epoch, self.serial)
    }
}

/// Identifies one resource allocation that an executor offers to an origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClaimId {
    /// The executor's epoch.
    pub epoch: Epoch,
    pub serial: u64,
}

/// Identifies the part of an attempt that runs on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaunchId {
    /// The executor's epoch.
    pub epoch: Epoch,
    /// Per-node sequence number without gaps, so an agent can store all seen launches as a few
    /// ranges.
    pub serial: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_ref_parses_valid_forms_and_rejects_invalid_ones() {
        for (input, expected) in [
            ("12", "12"),
            ("12.brno.example.org", "12.brno.example.org"),
            ("12[]", "12[]"),
            ("12[4]@brno", "12[4].brno"),
            ("12.brno@praha", "12.brno"),
        ] {
            assert_eq!(input.parse::<JobRef>().unwrap().to_string(), expected);
        }
        for invalid in ["", "x", "12[", "12[x]", "12.", "12./etc", "-1"] {
            assert!(invalid.parse::<JobRef>().is_err(), "{invalid}");
        }
    }
}
