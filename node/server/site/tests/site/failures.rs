//! Operations on a pair of sites of the current format version: partitions, restarts and job exits.

use hansa_api::{AgentToServerMessage, LaunchStatus};
use hansa_model::{AttemptPhase, AttemptResult, DurationMs, ExitReason, JobId, Version};
use hansa_site::SiteEvent;

use crate::grid::{TestGrid, create_site_name};

impl TestGrid {
    pub fn advance_seconds(&mut self, seconds: u64) {
        self.advance_time(DurationMs::from_secs(seconds));
    }

    pub fn disconnect_pair(&mut self) {
        for (site_index, peer) in [(0, 1), (1, 0)] {
            let site = create_site_name(peer);
            self.send_event(site_index, SiteEvent::PeerDown { site, cause: None });
        }
        self.in_flight.clear();
    }

    /// Connects the sites, and lets them exchange their records and adverts.
    pub fn connect_pair(&mut self, version: Version) {
        for (site_index, peer) in [(0, 1), (1, 0)] {
            self.send_event(site_index, SiteEvent::PeerUp(create_site_name(peer), version));
        }
        self.advance_seconds(2);
    }

    /// Disconnects the sites and restarts one from its replicated state. Its agent reconnects.
    pub fn restart_site(&mut self, site_index: usize, ncpus: u32) {
        self.disconnect_pair();
        self.load_snapshot(site_index, &self.take_snapshot(site_index), None);
        self.connect_agent(site_index, ncpus, Version::CURRENT);
    }

    pub fn is_launched(&self, job: &JobId) -> bool {
        self.launched.iter().any(|(_, launched)| launched == job)
    }

    pub fn exit_job(&mut self, job: &JobId, exit_code: u8) {
        self.end_job(job, ExitReason::Exited(exit_code).into());
    }

    /// Reports `result` for the last launch of `job`.
    pub fn end_job(&mut self, job: &JobId, result: AttemptResult) {
        let index = self.launched.iter().rposition(|(_, launched)| launched == job).unwrap();
        let (site_index, (node, launch)) = (self.launched[index].0, self.launch_ids[index].clone());
        let status = LaunchStatus {
            phase: AttemptPhase::Ended(result),
            control: Default::default(),
            control_ack: Default::default(),
        };
        let message = AgentToServerMessage::LaunchStatus { launch, status };
        self.send_event(site_index, SiteEvent::Agent { node, message });
        self.advance_time(DurationMs(200));
    }
}
