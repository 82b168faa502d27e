//! Estimates job runtimes from past jobs. Estimates affect only priority; reservations use the
//! walltime.

use std::collections::BTreeMap;

use hansa_model::{DurationMs, ResourceRequest};

const CLASS_SMOOTHING_FACTOR: f64 = 0.16;
const USER_SMOOTHING_FACTOR: f64 = 0.34;
/// Biases estimates downward, because misestimating a short job costs more than misestimating a
/// long one.
const ESTIMATE_BIAS_FACTOR: f64 = 0.57;
const MAX_CLASSES_PER_USER: usize = 256;

/// Exponential moving averages of the logarithm of the runtime in seconds.
#[derive(Debug, Default)]
pub struct RuntimeEstimator {
    /// Each user's runtime statistics, indexed by user index.
    users: Vec<UserRuntimeStats>,
}

#[derive(Debug, Default)]
struct UserRuntimeStats {
    run_count: u64,
    overall_average: Option<f64>,
    /// Averages keyed by CPU count and walltime, each with the `run_count` of its last update.
    classes: BTreeMap<(u64, DurationMs), (f64, u64)>,
}

impl RuntimeEstimator {
    pub fn record_runtime(&mut self, user: usize, request: &ResourceRequest, runtime: DurationMs) {
        let sample = to_clamped_seconds(runtime).ln();
        let update_average =
            |old: Option<f64>, rate| old.map_or(sample, |old| old + rate * (sample - old));
        self.users.resize_with(self.users.len().max(user + 1), UserRuntimeStats::default);
        let UserRuntimeStats { run_count, overall_average, classes } = &mut self.users[user];
        (*run_count, *overall_average) =
            (*run_count + 1, Some(update_average(*overall_average, USER_SMOOTHING_FACTOR)));
        let average = update_average(
            classes.get(&get_class_key(request)).map(|class| class.0),
            CLASS_SMOOTHING_FACTOR,
        );
        classes.insert(get_class_key(request), (average, *run_count));
        if classes.len() > MAX_CLASSES_PER_USER {
            classes.retain(|_, class| class.1 + MAX_CLASSES_PER_USER as u64 / 2 > *run_count);
        }
    }

    /// Returns a counter that changes whenever the estimates for `user` may have changed.
    pub fn get_version(&self, user: usize) -> u64 {
        self.users.get(user).map_or(0, |record| record.run_count)
    }

    /// Estimates the runtime in seconds from the user's similar jobs, falling back to all their
    /// jobs and then to the walltime.
    pub fn estimate_runtime(&self, user: usize, request: &ResourceRequest) -> f64 {
        let average = self.users.get(user).and_then(|record| {
            record
                .classes
                .get(&get_class_key(request))
                .map(|class| class.0)
                .or(record.overall_average)
        });
        let walltime = to_clamped_seconds(request.walltime);
        (ESTIMATE_BIAS_FACTOR * average.map_or(walltime, f64::exp)).clamp(1.0, walltime)
    }
}

fn get_class_key(request: &ResourceRequest) -> (u64, DurationMs) {
    (request.count_cpus(), request.walltime)
}

/// Converts `duration` to seconds, at least 1 so that the logarithm is not negative.
pub fn to_clamped_seconds(duration: DurationMs) -> f64 {
    (duration.0 as f64 / 1000.0).max(1.0)
}
