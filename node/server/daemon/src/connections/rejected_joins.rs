//! Limits the audit log entries for rejected joins, which any host can cause.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use hansa_model::{RequestError, escape_controls};

/// The sliding window of both limits.
const WINDOW: Duration = Duration::from_secs(3600);
const MAX_ENTRIES: usize = 30;
const MAX_ENTRIES_PER_ADDRESS: usize = 5;
/// The maximum length of the cause, which may quote the request.
const MAX_CAUSE_CHARS: usize = 200;

#[derive(Default)]
pub(crate) struct RejectedJoinLog(Mutex<RecentEntries>);

#[derive(Default)]
struct RecentEntries {
    entries: VecDeque<(Instant, IpAddr)>,
    /// The number of rejections since the last entry.
    suppressed_count: u64,
}

impl RejectedJoinLog {
    /// Returns the audit log text for the rejection of `member`, or `None` if a limit is reached.
    pub fn describe_rejection(
        &self,
        member: &str,
        address: SocketAddr,
        error: &RequestError,
        now: Instant,
    ) -> Option<String> {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        recent.entries.retain(|(time, _)| now.duration_since(*time) < WINDOW);
        let address_count = recent.entries.iter().filter(|(_, ip)| *ip == address.ip()).count();
        if recent.entries.len() >= MAX_ENTRIES || address_count >= MAX_ENTRIES_PER_ADDRESS {
            recent.suppressed_count += 1;
            return None;
        }
        recent.entries.push_back((now, address.ip()));
        let cause: String = error.to_string().chars().take(MAX_CAUSE_CHARS).collect();
        let action = format!("reject {member} from {address}: {}", escape_controls(&cause));
        Some(match std::mem::take(&mut recent.suppressed_count) {
            0 => action,
            count => format!("{action} ({count} earlier rejections were not logged)"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_limited_per_address_and_in_total() {
        let (log, start) = (RejectedJoinLog::default(), Instant::now());
        let error = RequestError::Unauthorized("unknown token".into());
        let reject = |host: u8, now| {
            log.describe_rejection("node n1", ([127, 0, 0, host], 9).into(), &error, now)
        };
        assert_eq!((0..100).filter_map(|_| reject(1, start)).count(), MAX_ENTRIES_PER_ADDRESS);
        let entries: Vec<_> = (2..102).filter_map(|host| reject(host, start)).collect();
        assert_eq!(entries.len(), MAX_ENTRIES - MAX_ENTRIES_PER_ADDRESS);
        assert!(entries[0].ends_with("(95 earlier rejections were not logged)"), "{entries:?}");
        assert!(reject(1, start + WINDOW).unwrap().contains("(75 earlier"));
    }
}
