//! Checks that placement does not change a job's result: at any site, each task reads its own
//! input.

use super::{CheckResult, Guarantee};
use crate::oracle::{Oracle, RunRecord};

const GUARANTEE: Guarantee = Guarantee::InputIsolation;

/// Checks that `run` read its own job's input, when its script ends. A job that stages in place
/// shares its home directory at every site, and is exempt.
pub(crate) fn check_input(oracle: &Oracle, run: &RunRecord) -> CheckResult {
    let (files, id) = (&run.get_spec().files, &run.get_attempt_id().job);
    if run.launch.is_first_node && !files.stage_in.is_empty() && !files.stages_without_sandbox {
        let owner = oracle.files.read_input(run.site, &run.launch.assignment);
        require!(owner == Some(id), "{id} read the input of {owner:?} on {}", run.node);
    }
    Ok(())
}
