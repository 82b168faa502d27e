//! The checks, one file per guarantee, and the events at which each runs.

/// Returns a violation of the file's `GUARANTEE` unless the condition holds.
macro_rules! require {
    ($holds:expr, $($detail:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(super::Violation { guarantee: GUARANTEE, detail: format!($($detail)*) });
        }
    };
}

mod accounting;
mod at_most_once;
mod command_ordering;
mod commit_once;
mod consent;
mod durability;
mod exit_status;
mod failure_isolation;
mod format_versions;
mod input_isolation;
mod lending_limits;
mod liveness;
mod no_overbooking;
mod no_spurious_rerun;
mod output_delivery;
mod partition_availability;
mod replica_consistency;

pub(crate) use commit_once::check_stage_out;
pub(crate) use consent::check_output_consent;
pub(crate) use durability::check_submit;
pub(crate) use failure_isolation::{check_hold, check_nodes};
pub(crate) use format_versions::{check_message, check_site_version};
use hansa_model::{JobStatus, RequestError};
pub(crate) use input_isolation::check_input;
pub(crate) use lending_limits::check_lending_limits;
pub(crate) use liveness::{check_idle_response, find_unfinished_work};
pub(crate) use no_overbooking::check_capacity;
pub(crate) use no_spurious_rerun::check_stop;
pub(crate) use partition_availability::find_unstarted_probe;
pub(crate) use replica_consistency::find_divergent_replicas;

use crate::oracle::{JobRecord, Oracle, RunRecord};
use crate::simulator::Simulator;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    Durability,
    AtMostOnce,
    NoSpuriousRerun,
    PartitionAvailability,
    NoOverbooking,
    ExitStatus,
    OutputDelivery,
    CommandOrdering,
    Liveness,
    Accounting,
    ReplicaConsistency,
    FormatVersions,
    InputIsolation,
    CommitOnce,
    Consent,
    FailureIsolation,
    LendingLimits,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{guarantee:?} is violated: {detail}")]
pub struct Violation {
    pub guarantee: Guarantee,
    pub detail: String,
}

type CheckResult = Result<(), Violation>;

/// Runs all start checks on `run`, before `run` is added to the oracle.
pub(crate) fn check_start(oracle: &Oracle, run: &RunRecord) -> CheckResult {
    let job = oracle.get_job_by_name(&run.get_spec().name);
    durability::check_start(oracle, job, run)?;
    at_most_once::check_start(oracle, job, run)?;
    no_spurious_rerun::check_start(oracle, job, run)?;
    commit_once::check_start(oracle, job, run)?;
    no_overbooking::check_start(oracle, job, run)?;
    command_ordering::check_start(oracle, job, run)
}

pub(crate) fn check_status(
    oracle: &Oracle,
    job: &JobRecord,
    status: &Result<JobStatus, RequestError>,
) -> CheckResult {
    durability::check_status(job, status)?;
    status.iter().filter(|status| status.state.is_terminal()).try_for_each(|status| {
        exit_status::check_status(oracle, job, status)?;
        failure_isolation::check_terminal_status(oracle, job, status)?;
        output_delivery::check_status(oracle, status)
    })
}

/// Checks each surviving site's history after the recovery phase, when every job has ended.
pub(crate) fn check_final_state(simulator: &Simulator) -> CheckResult {
    let oracle = &simulator.oracle;
    for site in simulator.list_surviving_sites() {
        let disk = &simulator.servers[simulator.sites[site].servers.start].disk;
        let history = disk.as_ref().map(|disk| disk.get_history()).unwrap_or_default();
        for status in history.finished_jobs.values() {
            let job = oracle.get_job_by_name(&status.spec.name);
            check_status(oracle, job, &Ok(status.clone()))?;
            exit_status::check_final_state(simulator, job, status)?;
            liveness::check_final_state(&history, job, status)?;
        }
        accounting::check_final_state(simulator, site, &history.accounting_records)?;
    }
    Ok(())
}
