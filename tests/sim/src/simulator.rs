//! The state of one simulation run, its event queue and its virtual clock.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;

use fastrand::Rng;
use hansa_model::{ClockReading, DurationMs, TimestampMs, Version};

use crate::checks::{Guarantee, Violation};
use crate::network::Network;
use crate::node::SimulatedNode;
use crate::oracle::Oracle;
use crate::requests::PendingRequests;
use crate::scenario::Scenario;
use crate::server::SimulatedServer;
use crate::sites::SimulatedSite;
use crate::{Counters, TraceCallback};

/// The true wall-clock time at the start of a run.
const START_WALL_TIME: TimestampMs = TimestampMs::from_secs(1_800_000_000);

type ScheduledEvent = Box<dyn FnOnce(&mut Simulator)>;

pub(crate) struct Simulator {
    pub scenario: Scenario,
    pub random: Rng,
    /// The virtual time since the run began. No host reads this clock directly.
    pub now: TimestampMs,
    pub sites: Vec<SimulatedSite>,
    pub servers: Vec<SimulatedServer>,
    pub nodes: Vec<SimulatedNode>,
    pub network: Network,
    pub requests: PendingRequests,
    pub oracle: Oracle,
    pub is_fault_phase: bool,
    pub counters: Counters,
    pub trace: Option<TraceCallback>,
    event_queue: BTreeMap<(TimestampMs, u64), ScheduledEvent>,
    scheduled_count: u64,
    violation: Option<Violation>,
}

/// The offsets of one host's clocks from virtual time.
#[derive(Clone, Copy, Default)]
pub(crate) struct ClockOffsets {
    pub wall_offset_ms: i64,
    /// The virtual time at which the monotonic clock read zero.
    pub boot_time: TimestampMs,
}

impl ClockOffsets {
    pub fn read_clocks(self, now: TimestampMs) -> ClockReading {
        let wall = TimestampMs(START_WALL_TIME.0 + now.0 + self.wall_offset_ms);
        ClockReading { wall, monotonic: TimestampMs(now.0 - self.boot_time.0) }
    }

    pub fn to_virtual_time(self, monotonic: TimestampMs) -> TimestampMs {
        TimestampMs(monotonic.0.saturating_add(self.boot_time.0))
    }
}

/// Parses a name or value that the simulator generated. Panics if it is invalid.
pub(crate) fn parse_or_panic<T: FromStr<Err: std::fmt::Debug>>(text: impl AsRef<str>) -> T {
    text.as_ref().parse().expect("the simulator spells its own values right")
}

impl Simulator {
    pub fn new(scenario: Scenario, random: Rng, trace: Option<TraceCallback>) -> Self {
        let mut oracle = Oracle::default();
        let is_current = |site: &usize| scenario.sites[*site].version == Version::CURRENT;
        oracle.current_version_sites = (0..scenario.sites.len()).filter(is_current).collect();
        Self {
            scenario,
            random,
            now: TimestampMs(0),
            sites: Vec::new(),
            servers: Vec::new(),
            nodes: Vec::new(),
            network: Network::default(),
            requests: PendingRequests::default(),
            oracle,
            is_fault_phase: false,
            counters: Counters::new(),
            trace,
            event_queue: BTreeMap::new(),
            scheduled_count: 0,
            violation: None,
        }
    }

    pub fn schedule_at(&mut self, time: TimestampMs, event: impl FnOnce(&mut Self) + 'static) {
        self.scheduled_count += 1;
        self.event_queue.insert((time.max(self.now), self.scheduled_count), Box::new(event));
    }

    /// Schedules `event` after a random delay within `delay_ms`.
    pub fn schedule_event_after(
        &mut self,
        delay_ms: RangeInclusive<u64>,
        event: impl FnOnce(&mut Self) + 'static,
    ) {
        let time = self.now + DurationMs(self.random.u64(delay_ms));
        self.schedule_at(time, event);
    }

    pub fn schedule_periodic(&mut self, interval_ms: u64, event: fn(&mut Self)) {
        self.schedule_event_after(interval_ms..=interval_ms, move |simulator| {
            event(simulator);
            simulator.schedule_periodic(interval_ms, event);
        });
    }

    pub fn run_for_duration(&mut self, duration: DurationMs) -> Result<(), Violation> {
        let end = self.now + duration;
        while self.violation.is_none()
            && let Some(next) = self.event_queue.first_entry().filter(|next| next.key().0 <= end)
        {
            self.now = next.key().0;
            self.oracle.time = self.now;
            next.remove()(self);
        }
        self.now = end;
        self.violation.take().map_or(Ok(()), Err)
    }

    /// Runs until `find_blocker` returns `None`. Reports a violation of `guarantee` if that takes
    /// longer than `timeout`.
    pub fn run_until(
        &mut self,
        timeout: DurationMs,
        guarantee: Guarantee,
        mut find_blocker: impl FnMut(&mut Self) -> Option<String>,
    ) -> Result<(), Violation> {
        let deadline = self.now + timeout;
        while let Some(detail) = find_blocker(self) {
            if self.now >= deadline {
                return Err(Violation { guarantee, detail });
            }
            self.run_for_duration(DurationMs(100))?;
        }
        Ok(())
    }

    /// Records the violation in `result`, if any, which ends the run.
    pub fn record_check_result(&mut self, result: Result<(), Violation>) {
        if let Err(violation) = result {
            trace!(self, "{violation}");
            self.violation.get_or_insert(violation);
        }
    }

    pub fn sample_probability(&mut self, thousandths: u32) -> bool {
        self.random.u32(..1000) < thousandths
    }

    pub fn choose_random_element<T>(&mut self, choices: Vec<T>) -> Option<T> {
        self.random.choice(choices)
    }

    pub fn increment_counter(&mut self, name: &'static str) {
        *self.counters.entry(name).or_default() += 1;
    }
}
