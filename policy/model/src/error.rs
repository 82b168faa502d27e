//! Errors for invalid values and rejected requests. A rejected request changes no state.

use serde::{Deserialize, Serialize};

use crate::codec::{Ignorable, NewVariant};
use crate::{JobId, NodeName, QueueName, ReservationNumber, SiteName, Text};

/// Error for text that cannot be parsed as a `kind`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid {kind}: {cause}")]
pub struct ValueError {
    pub kind: &'static str,
    pub text: String,
    pub cause: String,
}

impl ValueError {
    pub fn new(kind: &'static str, text: &str, cause: impl Into<String>) -> Self {
        Self { kind, text: text.chars().take(80).collect(), cause: cause.into() }
    }
}

/// The error response to a request. Messages start with the PBS text where one exists, because
/// tools match it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum RequestError {
    #[error("Unknown Job Id {0}")]
    UnknownJob(JobId),
    #[error("Job has finished")]
    Finished(JobId),
    #[error("Request invalid for state of job {0}")]
    WrongState(JobId),
    #[error("Cannot modify attribute while job running {attribute} {job}")]
    Running { job: JobId, attribute: String },
    #[error("job is not rerunnable {0}")]
    NotRerunnable(JobId),
    #[error("Unauthorized Request: {0}")]
    Unauthorized(String),
    #[error("Unknown queue {0}")]
    UnknownQueue(QueueName),
    #[error("Unknown node {0}")]
    UnknownNode(NodeName),
    #[error("Unknown site {0}")]
    UnknownSite(SiteName),
    #[error("Unknown Reservation Id R{0}")]
    UnknownReservation(ReservationNumber),
    #[error("Unknown resource Resource_List.{0}")]
    UnknownResource(String),
    #[error("Illegal attribute or resource value {attribute}: {cause}")]
    BadValue { attribute: String, cause: String },
    #[error("{subject} is too large: the limit is {limit}")]
    TooLarge { subject: String, limit: String },
    /// The site's policy rejects the job.
    #[error("Job rejected: {0}")]
    Rejected(String),
    #[error("Job can never run: {0}")]
    CanNeverRun(String),
    #[error("Invalid dependency: {0}")]
    BadDependency(String),
    #[error("{0}")]
    BadPolicy(String),
    /// The request is well formed but conflicts with the site's current state.
    #[error("{0}")]
    Conflict(String),
    /// The site or node that must handle the request does not respond.
    #[error("{} is unreachable", .0.description)]
    Unreachable(UnreachableTarget),
    /// No replica is currently the leader. The request may be retried; a retried submit creates
    /// only one job.
    #[error("the site has no leader at the moment")]
    NoLeader,
    /// The caller has exceeded its request rate. The request may be retried after a delay.
    #[error("{0}")]
    RateLimited(#[serde(with = "NewVariant::<2>")] String),
    /// The origin of the calling job requires proof that the job's site shares its owner's files.
    /// The client creates the file at this path, and asks the origin to look for it.
    #[error("this site must prove that it shares the files of the job's owner, by creating {0}")]
    FileProofRequired(#[serde(with = "NewVariant::<2>")] String),
}

/// The unreachable target of a request. Format version 1 encodes only `description`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnreachableTarget {
    /// The subject of the error message, such as "site brno".
    description: String,
    /// The name of the site or node, if the target is one.
    #[serde(with = "Ignorable::<2>")]
    pub name: Option<Text>,
}

impl RequestError {
    pub fn from_unreachable_site(name: &str) -> Self {
        let description = format!("site {name}");
        Self::Unreachable(UnreachableTarget { description, name: Some(name.into()) })
    }

    pub fn from_unreachable_node(name: &str) -> Self {
        let description = format!("node {name}");
        Self::Unreachable(UnreachableTarget { description, name: Some(name.into()) })
    }

    /// Builds an `Unreachable` error for a target that is neither a site nor a node.
    pub fn from_unreachable(description: impl Into<String>) -> Self {
        Self::Unreachable(UnreachableTarget { description: description.into(), name: None })
    }

    /// Converts a typed error to the message that [`RequestError::Conflict`] carries on the wire.
    pub fn from_conflict(error: impl std::error::Error) -> Self {
        Self::Conflict(error.to_string())
    }

    pub fn from_invalid_value(attribute: impl Into<String>, cause: impl ToString) -> Self {
        Self::BadValue { attribute: attribute.into(), cause: cause.to_string() }
    }

    pub fn from_exceeded_limit(subject: &str, limit: impl ToString) -> Self {
        Self::TooLarge { subject: subject.into(), limit: limit.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Version, codec};

    #[test]
    fn unreachable_target_has_its_name_only_from_version_2() {
        let error = RequestError::from_unreachable_site("brno");
        for (version, expected) in [
            (Version::FIRST, RequestError::from_unreachable("site brno")),
            (Version(2), error.clone()),
        ] {
            let mut bytes = Vec::new();
            codec::encode_version_into(&error, version, &mut bytes).unwrap();
            assert_eq!(codec::decode::<RequestError>(&bytes).unwrap(), expected);
            assert_eq!(expected.to_string(), "site brno is unreachable");
        }
    }
}
