//! Table columns of `hansa nodes`, `queues`, `sites` and `shares`.

use hansa_model::DurationMs;
use hansa_model::NodeRole;
use hansa_views::{FairshareEntry, Node, PeerConnectionState, Queue, Site};

use crate::output::{TableRow, format_bytes, format_local_time, format_optional, format_variant};

impl TableRow for Node {
    const COLUMNS: &[&str] = &["node", "state", "cpus", "memory", "gpus", "load", "jobs", "note"];

    fn format_cells(&self) -> Vec<String> {
        let last_contact =
            self.last_heard.map(|time| format!("last heard {}", format_local_time(time)));
        let maintenance = self.maintenance.map(|window| {
            let until = window
                .until
                .map(|time| format!(" until {}", format_local_time(time)))
                .unwrap_or_default();
            format!("maintenance from {}{until}", format_local_time(window.from))
        });
        let role =
            (self.scope.role != NodeRole::Compute).then(|| format!("{} host", self.scope.role));
        let binding = self.scope.account.as_ref().map(|account| format!("bound to {account}"));
        vec![
            self.name.clone(),
            format_variant(self.state),
            format!("{}/{}", self.used_cpus, self.ncpus),
            format!("{}/{}", format_bytes(self.used_mem_bytes), format_bytes(self.mem_bytes)),
            format_optional((self.ngpus > 0).then(|| format!("{}/{}", self.used_gpus, self.ngpus))),
            format!("{:.2}", self.load),
            self.jobs.len().to_string(),
            join_notes([role, binding, last_contact, maintenance, self.comment.clone()]),
        ]
    }
}

impl TableRow for Queue {
    const COLUMNS: &[&str] =
        &["queue", "kind", "max walltime", "queued", "held", "running", "guests", "other members"];

    fn format_cells(&self) -> Vec<String> {
        let members = self.members.iter().map(|member| match member.waiting {
            0 => member.site.clone(),
            waiting => format!("{} ({waiting} queued)", member.site),
        });
        vec![
            self.name.clone(),
            format_variant(self.kind),
            format_optional(self.max_walltime_s.map(DurationMs::from_secs)),
            (self.jobs.queued + self.jobs.waiting).to_string(),
            self.jobs.held.to_string(),
            (self.jobs.running + self.jobs.exiting).to_string(),
            self.guests.to_string(),
            members.collect::<Vec<_>>().join(", "),
        ]
    }
}

impl TableRow for Site {
    const COLUMNS: &[&str] =
        &["site", "link", "nodes", "cpus", "queued", "borrowed", "lent", "global queues", "note"];

    fn format_cells(&self) -> Vec<String> {
        let last_contact =
            (self.link == PeerConnectionState::Unreachable).then(|| match self.last_heard {
                Some(time) => format!("last heard {}", format_local_time(time)),
                None => "not heard since this server started".into(),
            });
        let round_trip = self.round_trip_s.filter(|_| self.link == PeerConnectionState::Up);
        let round_trip = round_trip.map(|seconds| format!("round trip {:.0} ms", seconds * 1e3));
        let images =
            (!self.images.is_empty()).then(|| format!("images: {}", self.images.join(", ")));
        let endorser = self.vouched_by.as_ref().map(|peer| format!("vouched for by {peer}"));
        let shared_queues = self.shared_queues.as_ref().unwrap_or(&self.queues);
        let mut unshared = self.queues.clone();
        unshared.retain(|queue| !shared_queues.contains(queue));
        let unshared =
            (!unshared.is_empty()).then(|| format!("not shared: {}", unshared.join(", ")));
        vec![
            self.name.clone(),
            format_variant(self.link),
            self.nodes.to_string(),
            format!("{}/{}", self.used_cpus, self.ncpus),
            self.waiting.to_string(),
            self.borrowed.to_string(),
            self.lent.to_string(),
            shared_queues.join(", "),
            join_notes([last_contact, self.cause.clone(), round_trip, endorser, images, unshared]),
        ]
    }
}

impl TableRow for FairshareEntry {
    const COLUMNS: &[&str] = &["name", "share", "usage"];

    fn format_cells(&self) -> Vec<String> {
        let format_percent = |fraction: f64| format!("{:.1}%", fraction * 100.0);
        vec![self.name.clone(), format_percent(self.share), format_percent(self.usage)]
    }
}

fn join_notes(notes: impl IntoIterator<Item = Option<String>>) -> String {
    notes.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
