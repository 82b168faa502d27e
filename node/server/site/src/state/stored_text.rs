//! Facts that the released formats store only as text.

use std::fmt;

use hansa_model::{JobId, SiteName};

/// A part of a stored string that the leader reads back. The wording is part of the format.
#[derive(Clone, Copy)]
pub(crate) enum StoredText<'a> {
    /// Prefix of `AttemptResult::stage_out_error` when a job ends with an attempt that was to be
    /// rerun. No later stage-out clears this error.
    ResultsDeclined,
    /// Prefix of the history event for an attempt of `job` at `site` that is retried.
    /// A task's event is in the history of its array.
    Requeued { job: &'a JobId, site: &'a SiteName },
    /// Suffix of a history event: the result of `AttemptResult::describe_files`.
    RetainedFiles(&'a str),
}

impl StoredText<'_> {
    /// Returns whether the stored string `text` was written with this part.
    pub fn occurs_in(self, text: &str) -> bool {
        let part = self.to_string();
        match self {
            Self::ResultsDeclined | Self::Requeued { .. } => text.starts_with(&part),
            Self::RetainedFiles(_) => text.ends_with(&part),
        }
    }
}

impl fmt::Display for StoredText<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ResultsDeclined => {
                formatter.write_str("its results were not staged out, since it was to run again")
            }
            Self::Requeued { job, site } => {
                write!(formatter, "{job} is queued again; at {site} it was ")
            }
            Self::RetainedFiles(description) => formatter.write_str(description),
        }
    }
}

#[cfg(test)]
mod tests {
    use hansa_model::JobRef;

    use super::*;

    #[test]
    fn text_stored_by_earlier_releases_is_recognized() {
        let (site, other_site) = ("brno".parse().unwrap(), "brno2".parse().unwrap());
        let job = "7".parse::<JobRef>().unwrap().to_job_id(&site);
        let event = "7.brno is queued again; at brno it was preempted";
        assert!(StoredText::Requeued { job: &job, site: &site }.occurs_in(event));
        assert!(!StoredText::Requeued { job: &job, site: &other_site }.occurs_in(event));

        let cause = "its results were not staged out, since it was to run again; disk full";
        assert!(StoredText::ResultsDeclined.occurs_in(cause));
        assert!(!StoredText::ResultsDeclined.occurs_in("disk full"));
    }
}
