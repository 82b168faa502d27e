//! Builds a workload from a site's accounting history and its current nodes.

use std::sync::Arc;

use hansa_api::NodeView;
use hansa_model::{Caller, DurationMs, EquivalenceClass, Gpu, Hardware, JobSpec, SiteName};
use hansa_site::AccountingRecord;

use crate::workload::{WorkloadJob, record_dropped_job};
use crate::{ReplayError, Workload};

impl Workload {
    /// Builds a workload from the `attempts` that ran on the site's nodes. A remote job is treated
    /// as submitted at its start time, by a local user named `name.site`.
    pub fn from_history(
        site: &SiteName,
        nodes: &[NodeView],
        attempts: &[AccountingRecord],
    ) -> Result<Self, ReplayError> {
        let mut workload = Self::new(site.to_string());
        workload.nodes =
            nodes.iter().map(|node| (node.name.clone(), build_hardware(node))).collect();
        for record in attempts {
            let cause = if record.exec_site != *site {
                "ran at another site"
            } else if record.class.queue.to_reservation_number().is_some() {
                "ran in an advance reservation"
            } else {
                let runtime =
                    record.usage.walltime.min(record.class.request.walltime).max(DurationMs(1));
                let submitted = record.submitted.unwrap_or(record.ended - runtime);
                workload.jobs.push(WorkloadJob {
                    submitted,
                    runtime,
                    submission: Arc::new(build_submission(site, &record.class)),
                });
                continue;
            };
            record_dropped_job(&mut workload.dropped, cause, || {
                format!("job {}", record.attempt.job)
            });
        }
        workload.validate_and_sort_jobs()
    }
}

/// Builds the hardware description of `node`. The GPU models are omitted, since the node's
/// resources already describe them.
fn build_hardware(node: &NodeView) -> Hardware {
    Hardware {
        host: node.host.clone(),
        ncpus: node.ncpus,
        mem: node.mem,
        gpus: vec![Gpu { model: "".into(), mem: Default::default() }; node.ngpus as usize],
        resources: node.resources.clone(),
        only_user: None,
    }
}

fn build_submission(site: &SiteName, class: &EquivalenceClass) -> (Caller, JobSpec) {
    let owner = &class.owner;
    let qualified_name = format!("{}.{}", owner.name, owner.site).parse().ok();
    let name = qualified_name.filter(|_| owner.site != *site).unwrap_or_else(|| owner.name.clone());
    let spec = JobSpec {
        queue: Some(class.queue.clone()),
        project: class.project.clone(),
        priority: class.priority,
        request: class.request.clone(),
        ..JobSpec::default()
    };
    (Caller::new(name, class.group.iter().cloned().collect()), spec)
}
