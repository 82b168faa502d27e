//! Selects the sites that may keep a backfill reservation for a blocked class.
//!
//! Every site estimates when it could start the job. If all of them drained nodes for it, one large
//! job would idle the grid, so the origin selects only the earliest: one site per job. A site that
//! has the reservation and still postpones its estimate is penalized.

use std::collections::BTreeMap;

use hansa_model::{DurationMs, SiteName, TimestampMs};

/// Another site takes over a reservation only if the wait shortens by more than `wait /
/// MIN_IMPROVEMENT_DIVISOR`.
const MIN_IMPROVEMENT_DIVISOR: u64 = 10;
/// Minimum improvement for a takeover, so that near ties do not cause flapping.
const MIN_IMPROVEMENT: DurationMs = DurationMs::from_secs(1);

#[derive(Debug, Default)]
pub struct StartEstimates {
    starts: BTreeMap<SiteName, TimestampMs>,
    reserving_sites: Vec<SiteName>,
    postponements: BTreeMap<SiteName, Postponement>,
}

/// How far a site's estimate has been postponed while it had the reservation.
#[derive(Clone, Copy, Debug)]
struct Postponement {
    last_start: TimestampMs,
    count: u64,
    total: DurationMs,
}

impl Postponement {
    /// Returns a penalty that is small for one postponement and grows quadratically with time for
    /// repeated ones.
    fn get_penalty(&self) -> DurationMs {
        self.total.saturating_mul(self.count)
    }
}

impl StartEstimates {
    /// Sets the start estimate of `site`. `None` withdraws it.
    pub fn set_estimate(&mut self, site: &SiteName, start: Option<TimestampMs>) {
        let Some(start) = start else {
            self.starts.remove(site);
            return;
        };
        self.starts.insert(site.clone(), start);
        let initial = Postponement { last_start: start, count: 0, total: DurationMs::ZERO };
        let postponement = self.postponements.entry(site.clone()).or_insert(initial);
        let delay = start.duration_since(postponement.last_start);
        if !self.reserving_sites.contains(site) {
            postponement.last_start = start;
        } else if delay > MIN_IMPROVEMENT {
            *postponement = Postponement {
                last_start: start,
                count: postponement.count + 1,
                total: postponement.total + delay,
            };
        }
    }

    /// Clears the postponements after a job leaves the class, since later estimates refer to
    /// another job.
    pub fn reset_postponements(&mut self) {
        self.postponements.clear();
    }

    pub fn get_earliest_start(&self) -> Option<TimestampMs> {
        self.starts.values().min().copied()
    }

    pub fn reserving_sites(&self) -> &[SiteName] {
        &self.reserving_sites
    }

    /// Selects up to `job_count` reserving sites, and returns whether the selection changed.
    pub fn select_reserving_sites(&mut self, now: TimestampMs, job_count: u64) -> bool {
        let to_adjusted_start = |(site, &start): (&SiteName, &TimestampMs)| {
            let start = start
                + self.postponements.get(site).map_or(DurationMs::ZERO, Postponement::get_penalty);
            let margin = DurationMs(start.duration_since(now).0 / MIN_IMPROVEMENT_DIVISOR)
                .max(MIN_IMPROVEMENT);
            (if self.reserving_sites.contains(site) { start - margin } else { start }, site.clone())
        };
        let mut ranked_sites: Vec<_> = self.starts.iter().map(to_adjusted_start).collect();
        ranked_sites.sort_unstable();
        let max_sites = usize::try_from(job_count).unwrap_or(usize::MAX);
        let mut selected_sites: Vec<_> =
            ranked_sites.into_iter().take(max_sites).map(|(_, site)| site).collect();
        selected_sites.sort_unstable();
        std::mem::replace(&mut self.reserving_sites, selected_sites) != self.reserving_sites
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earliest_site_reserves_and_near_tie_keeps_selection() {
        let [brno, praha]: [SiteName; 2] = ["brno", "praha"].map(|name| name.parse().unwrap());
        let mut estimates = StartEstimates::default();
        let mut update_estimate = |site, seconds: Option<i64>, job_count| {
            estimates.set_estimate(site, seconds.map(TimestampMs::from_secs));
            estimates.select_reserving_sites(TimestampMs(0), job_count);
            estimates.reserving_sites().iter().map(SiteName::to_string).collect::<Vec<_>>()
        };
        assert_eq!(update_estimate(&brno, Some(1000), 1), ["brno"]);
        assert_eq!(update_estimate(&praha, Some(950), 1), ["brno"]);
        assert_eq!(update_estimate(&praha, Some(800), 1), ["praha"]);
        assert_eq!(update_estimate(&praha, Some(800), 2), ["brno", "praha"]);
        assert_eq!(update_estimate(&praha, None, 1), ["brno"]);
    }

    #[test]
    fn repeatedly_postponing_site_loses_reservation_permanently() {
        let [brno, praha]: [SiteName; 2] = ["brno", "praha"].map(|name| name.parse().unwrap());
        let mut estimates = StartEstimates::default();
        estimates.set_estimate(&brno, Some(TimestampMs::from_secs(36_000)));
        let reserving_sites = (0..600).map(|minute| {
            let now = TimestampMs::from_secs(60 * minute);
            estimates.set_estimate(&praha, Some(now + DurationMs::from_secs(60)));
            estimates.select_reserving_sites(now, 1);
            estimates.reserving_sites()[0].clone()
        });
        let reserving_sites: Vec<_> = reserving_sites.collect();
        assert_eq!(reserving_sites[..3], [praha.clone(), praha.clone(), praha]);
        assert!(reserving_sites[30..].iter().all(|site| *site == brno));
    }
}
