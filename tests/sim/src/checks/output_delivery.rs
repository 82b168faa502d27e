//! Checks that a job does not finish until its files are staged out or its status says where they
//! are retained.

use hansa_model::{ExitReason, JobStatus};

use super::{CheckResult, Guarantee};
use crate::oracle::Oracle;

const GUARANTEE: Guarantee = Guarantee::OutputDelivery;

pub(super) fn check_status(oracle: &Oracle, status: &JobStatus) -> CheckResult {
    if let Some(execution) = status.execution.as_ref().filter(|_| status.spec.files.is_portable())
        && let Some(result) = &execution.result
        && matches!(result.exit_reason, ExitReason::Exited(_))
    {
        let is_staged_out = oracle.delivered_attempts.contains(&execution.attempt);
        require!(
            is_staged_out || result.stage_out_error.is_some(),
            "{} ended without its files",
            status.id
        );
    }
    Ok(())
}
