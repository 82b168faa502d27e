//! Tests of how the results of a job's nodes combine into its exit status.

use hansa_api::{AgentToServerMessage, LaunchStatus};
use hansa_model::{AttemptPhase, DurationMs, ExceededLimit, ExitReason};
use hansa_site::SiteEvent;

use crate::grid::{TestGrid, create_job_spec};

const OVER_WALLTIME: ExitReason = ExitReason::OverLimit(ExceededLimit::Walltime);

/// Ends a two-node job with `exit_reasons`, its other node first, and returns the reported reason.
fn run_two_node_job(exit_reasons: [ExitReason; 2]) -> ExitReason {
    let mut grid = TestGrid::new(&[1]);
    grid.join_node(0, "n2".parse().unwrap(), 1);
    let mut spec = create_job_spec(1);
    spec.request.chunks[0].count = 2;
    let id = grid.submit_job(0, spec);
    grid.advance_time(DurationMs::from_secs(1));
    assert_eq!(grid.launch_ids.len(), 2);
    for ((node, launch), exit_reason) in grid.launch_ids.clone().into_iter().zip(exit_reasons) {
        let status = LaunchStatus {
            phase: AttemptPhase::Ended(exit_reason.into()),
            control: Default::default(),
            control_ack: Default::default(),
        };
        let message = AgentToServerMessage::LaunchStatus { launch, status };
        grid.send_event(0, SiteEvent::Agent { node, message });
    }
    grid.get_status(0, &id).execution.unwrap().result.unwrap().exit_reason
}

#[test]
fn expired_allocation_on_other_node_does_not_replace_script_exit_code() {
    assert_eq!(run_two_node_job([OVER_WALLTIME, ExitReason::Exited(7)]), ExitReason::Exited(7));
    assert_eq!(run_two_node_job([OVER_WALLTIME, ExitReason::Signalled(15)]), OVER_WALLTIME);
}

#[test]
fn memory_limit_on_other_node_is_reported_as_cause_of_script_failure() {
    let over_memory = ExitReason::OverLimit(ExceededLimit::Memory);
    assert_eq!(run_two_node_job([over_memory.clone(), ExitReason::Exited(1)]), over_memory);
}
