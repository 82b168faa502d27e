//! Tracks launch failures per node and account.
//!
//! A node is excluded only for the account whose launches failed on it, and only temporarily. One
//! user therefore cannot make a node unavailable to others, and no operator action is needed. Times
//! are monotonic.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hansa_model::{DurationMs, JobId, NodeName, TimestampMs, UserName};

/// How long a node is excluded after a job's second failure on it, so that another site can claim
/// the job.
const REPEAT_FAILURE_EXCLUSION: DurationMs = DurationMs::from_secs(1);
/// The initial cooldown. It doubles each time the node fails again.
const INITIAL_COOLDOWN: DurationMs = DurationMs::from_secs(10);
const MAX_COOLDOWN: DurationMs = DurationMs::from_secs(600);
/// How long a failure is retained.
const FAILURE_TTL: DurationMs = DurationMs::from_secs(3600);
/// The maximum number of failures kept per node and account, unless `threshold` is larger.
const MAX_FAILURE_COUNT: usize = 64;

#[derive(Default)]
pub(crate) struct LaunchFailureTracker {
    nodes: BTreeMap<NodeName, BTreeMap<UserName, FailureHistory>>,
    /// The nodes on which each job has failed.
    jobs: BTreeMap<JobId, BTreeSet<NodeName>>,
}

#[derive(Default)]
struct FailureHistory {
    /// At most one entry per job.
    failures: VecDeque<FailureEntry>,
    cause: String,
    last_failure: TimestampMs,
    cooldown: Option<Cooldown>,
}

struct FailureEntry {
    job: JobId,
    /// The time until which this failure alone excludes the node for the account.
    excluded_until: Option<TimestampMs>,
    /// False if the failure is not specific to the node: the job has also failed elsewhere, or
    /// lacks a file.
    is_node_specific: bool,
    /// The node has since started another job of the account.
    is_outdated: bool,
}

#[derive(Clone, Copy)]
struct Cooldown {
    until: TimestampMs,
    duration: DurationMs,
    /// The number of failures required for the cooldown to stay in effect. Zero if a job that
    /// failed on the node has started elsewhere.
    required_count: usize,
}

/// One failed launch.
pub(crate) struct FailedLaunch<'a> {
    pub node: &'a NodeName,
    pub job: &'a JobId,
    pub account: &'a UserName,
    pub cause: &'a str,
    pub is_node_specific: bool,
}

impl FailureHistory {
    fn count_node_specific_failures(&self) -> usize {
        self.failures.iter().filter(|failure| failure.is_node_specific).count()
    }

    /// Returns the cooldown, or `None` once the failures that caused it are attributed to their
    /// jobs.
    fn get_cooldown(&self) -> Option<Cooldown> {
        self.cooldown
            .filter(|cooldown| self.count_node_specific_failures() >= cooldown.required_count)
    }

    fn start_cooldown(&mut self, now: TimestampMs, required_count: usize) {
        self.cooldown = Some(match self.get_cooldown() {
            Some(last) if last.until > now => {
                Cooldown { required_count: required_count.min(last.required_count), ..last }
            }
            last => {
                let duration = last.map_or(INITIAL_COOLDOWN, |last| {
                    last.duration.saturating_mul(2).min(MAX_COOLDOWN)
                });
                Cooldown { until: now + duration, duration, required_count }
            }
        });
    }

    fn get_exclusion_end(&self) -> Option<TimestampMs> {
        let retry = self.failures.iter().filter_map(|failure| failure.excluded_until).max();
        retry.max(self.get_cooldown().map(|cooldown| cooldown.until))
    }
}

impl LaunchFailureTracker {
    /// Records a failed `launch`. The node gets a cooldown after `threshold` jobs have failed only
    /// on it.
    pub fn record_failure(
        &mut self,
        launch: &FailedLaunch<'_>,
        threshold: usize,
        now: TimestampMs,
    ) {
        let FailedLaunch { node, job, account, cause, is_node_specific } = *launch;
        let nodes = self.jobs.entry(job.clone()).or_default();
        let is_repeat = !nodes.insert(node.clone());
        let (is_node_specific, excluded_until) = (
            is_node_specific && nodes.len() == 1,
            is_repeat.then_some(now + REPEAT_FAILURE_EXCLUSION),
        );
        self.edit_failures(job, |history, index| {
            let failure = &mut history.failures[index];
            (failure.is_node_specific, failure.excluded_until) = (false, excluded_until);
        });
        let history = self.update_history(node, account, cause, now);
        history.failures.retain(|failure| failure.job != *job);
        history.failures.push_back(FailureEntry {
            job: job.clone(),
            excluded_until,
            is_node_specific,
            is_outdated: false,
        });
        if !is_repeat && history.count_node_specific_failures() >= threshold {
            history.start_cooldown(now, threshold);
        }
        let is_full = history.failures.len() > MAX_FAILURE_COUNT.max(threshold);
        let oldest = history.failures.pop_front_if(|_| is_full);
        self.remove_from_job_index(node, oldest);
    }

    /// Starts a cooldown because `node` reports that it cannot run jobs of `account`.
    pub fn record_account_rejection(
        &mut self,
        node: &NodeName,
        account: &UserName,
        cause: &str,
        now: TimestampMs,
    ) {
        self.update_history(node, account, cause, now).start_cooldown(now, 0);
    }

    /// Ends the cooldown of `node` for `account`, since it has started one of the account's jobs.
    pub fn record_start(&mut self, node: &NodeName, account: &UserName) {
        if let Some(history) =
            self.nodes.get_mut(node).and_then(|accounts| accounts.get_mut(account))
        {
            history.cooldown = None;
            for failure in &mut history.failures {
                (failure.is_node_specific, failure.is_outdated) = (false, true);
            }
        }
    }

    /// Attributes the failures of `job` to the nodes, since the job has started elsewhere.
    pub fn attribute_to_nodes(&mut self, job: &JobId, now: TimestampMs) {
        self.edit_failures(job, |history, index| {
            if !history.failures[index].is_outdated {
                history.start_cooldown(now, 0);
            }
        });
        self.clear_job(job);
    }

    /// Removes the failures of `job`, which were caused by the job or are already handled.
    pub fn clear_job(&mut self, job: &JobId) {
        self.edit_failures(job, |history, index| _ = history.failures.remove(index));
        self.jobs.remove(job);
    }

    pub fn clear_node(&mut self, node: &NodeName) {
        for history in self.nodes.remove(node).unwrap_or_default().into_values() {
            self.remove_from_job_index(node, history.failures);
        }
    }

    /// Removes expired failures of `node`, and returns the next time at which an exclusion or a
    /// failure expires.
    pub fn expire_failures(&mut self, node: &NodeName, now: TimestampMs) -> Option<TimestampMs> {
        let is_expired = |history: &FailureHistory| {
            history.last_failure + FAILURE_TTL <= now
                || history.failures.is_empty() && history.get_cooldown().is_none()
        };
        let accounts = self.nodes.get(node)?.iter().filter(|(_, history)| is_expired(history));
        let expired: Vec<_> = accounts.map(|(account, _)| account.clone()).collect();
        for account in &expired {
            self.clear_account(node, account);
        }
        let next_change = |history: &FailureHistory| {
            let exclusion_end = history.get_exclusion_end().filter(|time| *time > now);
            exclusion_end.unwrap_or(history.last_failure + FAILURE_TTL)
        };
        self.nodes.get(node)?.values().map(next_change).min()
    }

    pub fn list_failed_nodes(&self, job: &JobId) -> Vec<NodeName> {
        self.jobs.get(job).into_iter().flatten().cloned().collect()
    }

    pub fn has_node(&self, node: &NodeName) -> bool {
        self.nodes.contains_key(node)
    }

    pub fn iter_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.keys()
    }

    /// Whether failures are attributed to `node` and it has launched no job of `account` since.
    pub fn has_cooldown(&self, node: &NodeName, account: &UserName) -> bool {
        let history = self.nodes.get(node).and_then(|accounts| accounts.get(account));
        history.is_some_and(|history| history.get_cooldown().is_some())
    }

    /// Returns the accounts for which `node` is excluded at `now`.
    pub fn get_excluded_accounts(&self, node: &NodeName, now: TimestampMs) -> BTreeSet<UserName> {
        let accounts = self.nodes.get(node).into_iter().flatten();
        let excluded = accounts.filter(|(_, history)| history.get_exclusion_end() > Some(now));
        excluded.map(|(account, _)| account.clone()).collect()
    }

    /// Returns the failure cause on some node that has a cooldown for `account`.
    pub fn find_cause(&self, account: &UserName) -> Option<&str> {
        let mut histories = self.nodes.values().filter_map(|accounts| accounts.get(account));
        Some(&histories.find(|history| history.get_cooldown().is_some())?.cause)
    }

    /// Describes the cooldown of `node`, if any, as text to follow the node's name.
    pub fn describe_cooldown(&self, node: &NodeName, now: TimestampMs) -> Option<String> {
        let accounts = self.nodes.get(node)?.iter();
        let cooldowns = accounts.filter_map(|(account, history)| {
            Some((history.get_cooldown()?.until, account, &history.cause))
        });
        let (count, (until, account, cause)) = (cooldowns.clone().count(), cooldowns.max()?);
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        let retry = if until > now {
            format!("in {}", until.duration_since(now))
        } else {
            "with the next job".into()
        };
        Some(format!(
            "fails to launch jobs of {account}{others}, and is tried again {retry}: {cause}"
        ))
    }

    fn update_history(
        &mut self,
        node: &NodeName,
        account: &UserName,
        cause: &str,
        now: TimestampMs,
    ) -> &mut FailureHistory {
        let accounts = self.nodes.entry(node.clone()).or_default();
        let history = accounts.entry(account.clone()).or_default();
        (history.cause, history.last_failure) = (cause.into(), now);
        history
    }

    /// Calls `edit` with the history and index of each failure of `job`.
    fn edit_failures(&mut self, job: &JobId, edit: impl Fn(&mut FailureHistory, usize)) {
        for node in self.jobs.get(job).into_iter().flatten() {
            for history in self.nodes.get_mut(node).into_iter().flat_map(BTreeMap::values_mut) {
                if let Some(index) = history.failures.iter().position(|failure| failure.job == *job)
                {
                    edit(history, index);
                }
            }
        }
    }

    fn clear_account(&mut self, node: &NodeName, account: &UserName) {
        let Some(accounts) = self.nodes.get_mut(node) else { return };
        let history = accounts.remove(account).unwrap_or_default();
        if accounts.is_empty() {
            self.nodes.remove(node);
        }
        self.remove_from_job_index(node, history.failures);
    }

    fn remove_from_job_index(
        &mut self,
        node: &NodeName,
        failures: impl IntoIterator<Item = FailureEntry>,
    ) {
        for FailureEntry { job, .. } in failures {
            if self.jobs.get_mut(&job).is_some_and(|nodes| nodes.remove(node) && nodes.is_empty()) {
                self.jobs.remove(&job);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use hansa_model::{JobNumber, JobRef};

    use super::*;

    fn parse_value<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
        text.parse().unwrap()
    }

    fn create_job_id(number: u64) -> JobId {
        let number = JobNumber(number);
        parse_value::<JobRef>(&number.to_string()).to_job_id(&parse_value("brno"))
    }

    fn record_failures(
        tracker: &mut LaunchFailureTracker,
        node: &str,
        numbers: std::ops::Range<u64>,
        now: TimestampMs,
    ) {
        for job in numbers.map(create_job_id) {
            let (node, account) = (&parse_value(node), &parse_value("ann"));
            tracker.record_failure(
                &FailedLaunch { node, job: &job, account, cause: "", is_node_specific: true },
                3,
                now,
            );
        }
    }

    fn is_excluded(tracker: &LaunchFailureTracker, node: &str, seconds: i64) -> bool {
        !tracker
            .get_excluded_accounts(&parse_value(node), TimestampMs::from_secs(seconds))
            .is_empty()
    }

    #[test]
    fn node_cooldown_doubles_on_failures_and_resets_on_job_start() {
        let mut tracker = LaunchFailureTracker::default();
        record_failures(&mut tracker, "n1", 0..2, TimestampMs(0));
        assert!(!is_excluded(&tracker, "n1", 0));
        record_failures(&mut tracker, "n1", 2..5, TimestampMs(0));
        assert!(is_excluded(&tracker, "n1", 9) && !is_excluded(&tracker, "n1", 10));
        record_failures(&mut tracker, "n1", 5..6, TimestampMs::from_secs(10));
        assert!(is_excluded(&tracker, "n1", 29) && !is_excluded(&tracker, "n1", 30));
        tracker.record_start(&parse_value("n1"), &parse_value("ann"));
        tracker.attribute_to_nodes(&create_job_id(0), TimestampMs::from_secs(11));
        assert!(!is_excluded(&tracker, "n1", 11));
    }

    #[test]
    fn repeated_failures_of_same_jobs_do_not_extend_cooldown() {
        let mut tracker = LaunchFailureTracker::default();
        record_failures(&mut tracker, "n1", 0..3, TimestampMs(0));
        record_failures(&mut tracker, "n1", 0..3, TimestampMs::from_secs(10));
        assert!(is_excluded(&tracker, "n1", 10) && !is_excluded(&tracker, "n1", 11));
    }

    #[test]
    fn failure_is_attributed_to_node_only_if_job_does_not_fail_elsewhere() {
        let mut tracker = LaunchFailureTracker::default();
        record_failures(&mut tracker, "n1", 0..3, TimestampMs(0));
        assert!(is_excluded(&tracker, "n1", 0));
        record_failures(&mut tracker, "n2", 0..3, TimestampMs(0));
        assert!(!is_excluded(&tracker, "n1", 0) && !is_excluded(&tracker, "n2", 0));
        tracker.attribute_to_nodes(&create_job_id(0), TimestampMs(0));
        assert!(is_excluded(&tracker, "n1", 9) && is_excluded(&tracker, "n2", 9));

        for node in ["n1", "n2"] {
            assert_eq!(
                tracker.expire_failures(&parse_value(node), TimestampMs(0) + FAILURE_TTL),
                None
            );
        }
        assert!(tracker.nodes.is_empty() && tracker.jobs.is_empty());
    }
}
