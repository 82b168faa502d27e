//! Services that the pure state machine needs from the host: clocks, signing keys and time zones.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use croner::Cron;
use hansa_model::{ClockReading, Recurrence, TimestampMs};
use hansa_replica::{RecurrenceError, ReplicaServices};
use hansa_transport::{CertificateAuthority, is_ca_successor, verify_signature};
use jiff::Timestamp;
use tokio::sync::watch;

use crate::cron::normalize_expression;

pub(crate) fn read_clock() -> ClockReading {
    static PROCESS_START: LazyLock<Instant> = LazyLock::new(Instant::now);
    ClockReading {
        wall: TimestampMs(Timestamp::now().as_millisecond()),
        monotonic: TimestampMs(PROCESS_START.elapsed().as_millis() as i64),
    }
}

pub(crate) struct HostServices(pub watch::Receiver<Arc<CertificateAuthority>>);

impl ReplicaServices for HostServices {
    fn sign_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        self.0.borrow().sign_record(bytes)
    }

    fn is_ca_successor(&self, pinned: &[u8], candidate: &[u8]) -> bool {
        is_ca_successor(pinned, candidate)
    }

    fn verify_signature(&self, ca_certificate: &[u8], bytes: &[u8], signature: &[u8]) -> bool {
        verify_signature(ca_certificate, bytes, signature)
    }

    fn get_next_occurrence(
        &self,
        rule: &Recurrence,
        after: TimestampMs,
    ) -> Result<TimestampMs, RecurrenceError> {
        find_next_occurrence(rule, after)
    }
}

/// Returns the first occurrence of `rule` after `after`. As in cron, a fixed time that a DST change
/// skips or repeats occurs exactly once.
fn find_next_occurrence(
    rule: &Recurrence,
    after: TimestampMs,
) -> Result<TimestampMs, RecurrenceError> {
    let cron = normalize_expression(&rule.cron).parse::<Cron>();
    let cron = cron.map_err(|cause| RecurrenceError::InvalidExpression {
        expression: rule.cron.clone(),
        cause: cause.into(),
    })?;
    let after = Timestamp::from_second(after.as_secs()).and_then(|time| time.in_tz(&rule.zone));
    let after = after.map_err(|cause| RecurrenceError::InvalidZonedTime(cause.into()))?;
    let next = cron.find_next_occurrence(&after, false);
    let next = next.map_err(|_| RecurrenceError::NoOccurrence { expression: rule.cron.clone() })?;
    Ok(TimestampMs(next.timestamp().as_millisecond()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_next_occurrence(
        cron: &str,
        zone: &str,
        after: &str,
    ) -> Result<String, RecurrenceError> {
        let rule = Recurrence { cron: cron.into(), zone: zone.into() };
        let after = TimestampMs(after.parse::<Timestamp>().unwrap().as_millisecond());
        Ok(Timestamp::from_millisecond(find_next_occurrence(&rule, after)?.0).unwrap().to_string())
    }

    #[test]
    fn daily_schedule_occurs_once_on_dst_transition_days() {
        for (after, expected) in [
            ("2027-03-27T01:30:00.5Z", "2027-03-28T01:00:00Z"),
            ("2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"),
            ("2027-10-30T00:30:00Z", "2027-10-31T00:30:00Z"),
            ("2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"),
            ("2027-10-31T01:10:00Z", "2027-11-01T01:30:00Z"),
        ] {
            assert_eq!(
                format_next_occurrence("30 2 * * *", "Europe/Prague", after).unwrap(),
                expected,
                "{after}"
            );
        }
    }

    /// The expected times are those that croner 4.0.3 computes.
    #[test]
    fn stored_expressions_match_croner_4_occurrences() {
        for (cron, expected) in [
            ("30 8 * * 1-5", ["2027-01-01T08:30:00Z", "2027-01-04T08:30:00Z"]),
            ("@monthly", ["2027-02-01T00:00:00Z", "2027-03-01T00:00:00Z"]),
            ("@weekly", ["2027-01-03T00:00:00Z", "2027-01-10T00:00:00Z"]),
            ("0 0 * * sat-sun", ["2027-01-02T00:00:00Z", "2027-01-03T00:00:00Z"]),
            ("15 30 8 * * *", ["2027-01-01T08:30:15Z", "2027-01-02T08:30:15Z"]),
            ("0 0 13 * FRI", ["2027-01-08T00:00:00Z", "2027-01-13T00:00:00Z"]),
            ("0 0 13 * +FRI", ["2027-08-13T00:00:00Z", "2028-10-13T00:00:00Z"]),
            ("0 0 ? * FRI#2", ["2027-01-08T00:00:00Z", "2027-02-12T00:00:00Z"]),
            ("0 0 * * FRIL", ["2027-01-29T00:00:00Z", "2027-02-26T00:00:00Z"]),
            ("0 0 L * *", ["2027-01-31T00:00:00Z", "2027-02-28T00:00:00Z"]),
            // croner 5 rejects the following cron expressions or parses them differently.
            ("0 0 * * SUN-SUN", ["2027-01-02T00:00:00Z", "2027-01-03T00:00:00Z"]),
            ("0 0 * * JAN", ["2027-01-04T00:00:00Z", "2027-01-11T00:00:00Z"]),
            ("MON 0 * * *", ["2027-01-01T00:01:00Z", "2027-01-02T00:01:00Z"]),
            ("0 0 * JANFEB *", ["2027-12-01T00:00:00Z", "2027-12-02T00:00:00Z"]),
            ("0 0 * * */FRI", ["2027-01-03T00:00:00Z", "2027-01-08T00:00:00Z"]),
            ("0, 0 ,5,, * *", ["2027-01-05T00:00:00Z", "2027-02-05T00:00:00Z"]),
            ("0 0 , * MON", ["2027-01-04T00:00:00Z", "2027-01-11T00:00:00Z"]),
            ("0 0 15 * L", ["2027-01-15T00:00:00Z", "2027-02-15T00:00:00Z"]),
            ("0 0 * * 1,L", ["2027-01-04T00:00:00Z", "2027-01-11T00:00:00Z"]),
            ("0 0 * * 5#2L", ["2027-01-29T00:00:00Z", "2027-02-26T00:00:00Z"]),
            ("0 0 * * 5LL", ["2027-01-29T00:00:00Z", "2027-02-26T00:00:00Z"]),
            ("0 0 16W5 * *", ["2027-01-15T00:00:00Z", "2027-02-16T00:00:00Z"]),
            ("0 0 L,LW * *", ["2027-01-29T00:00:00Z", "2027-02-26T00:00:00Z"]),
            ("0 0 0 1 1 * */2", ["2029-01-01T00:00:00Z", "2031-01-01T00:00:00Z"]),
        ] {
            let first = format_next_occurrence(cron, "UTC", "2027-01-01T00:00:00Z").unwrap();
            let second = format_next_occurrence(cron, "UTC", &first).unwrap();
            assert_eq!([first, second], expected, "{cron}");
        }
    }

    #[test]
    fn steps_and_lists_skip_dst_gap_and_repeat_in_dst_overlap() {
        for (cron, after, expected) in [
            ("*/30 2 * * *", "2027-03-27T12:00:00Z", "2027-03-29T00:00:00Z"),
            ("0 2,14 * * *", "2027-03-27T14:00:00Z", "2027-03-28T12:00:00Z"),
            ("0 2,14 * * *", "2027-10-31T00:00:00Z", "2027-10-31T01:00:00Z"),
            ("*/30 * * * *", "2027-10-31T00:30:00Z", "2027-10-31T01:00:00Z"),
        ] {
            assert_eq!(
                format_next_occurrence(cron, "Europe/Prague", after).unwrap(),
                expected,
                "{cron} {after}"
            );
        }
    }

    #[test]
    fn rejects_empty_fields_and_wrong_field_counts() {
        for cron in ["", "0 0 * *", "0 0 0 * * * * *", "0 , * * * *", "0 0 * * L", "0 0 1 * +"] {
            assert!(format_next_occurrence(cron, "UTC", "2027-01-01T00:00:00Z").is_err(), "{cron}");
        }
    }

    #[test]
    fn error_names_invalid_expression_or_time_zone() {
        let format_error = |cron, zone| {
            format_next_occurrence(cron, zone, "2027-01-01T00:00:00Z").unwrap_err().to_string()
        };
        assert!(format_error("61 * * * *", "UTC").contains("61 * * * *"));
        assert!(format_error("0 0 * * *", "Mars/Olympus").contains("Mars/Olympus"));
        assert!(format_error("0 0 30 2 *", "UTC").contains("has no future occurrence"));
    }
}
