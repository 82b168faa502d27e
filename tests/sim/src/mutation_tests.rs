//! Mutation tests: each disables one protocol invariant in the production code, and asserts that
//! the checks detect it.
//!
//! Any code change alters a seed's execution, so each test searches seeds on small grids with the
//! faults that its invariant protects against.

use fastrand::Rng;
use hansa_model::{DurationMs, Invariant, Version};

use crate::checks::Guarantee::{self, *};
use crate::faults::Fault::{self, *};
use crate::lending::LendingScenario;
use crate::run_scenario;
use crate::scenario::{NetworkFaultRates, Scenario, SiteScenario};
use crate::upgrades::PREVIOUS_VERSION;

const RELIABLE_NETWORK: NetworkFaultRates =
    NetworkFaultRates { lost: 0, duplicated: 0, delayed: 0 };
const LOSSY_NETWORK: NetworkFaultRates = NetworkFaultRates { lost: 200, duplicated: 0, delayed: 0 };
const DUPLICATING_NETWORK: NetworkFaultRates =
    NetworkFaultRates { lost: 0, duplicated: 800, delayed: 100 };

fn build_small_scenario(faults: &[Fault], fault_rates: NetworkFaultRates) -> Scenario {
    let site = |node_count, version| SiteScenario {
        replica_count: 1,
        node_count,
        has_fencing: false,
        preempt_modes: &[],
        version,
        lending: LendingScenario::default(),
    };
    Scenario {
        sites: vec![site(1, Version::CURRENT), site(2, PREVIOUS_VERSION)],
        fault_phase_duration: DurationMs::from_secs(15),
        job_count: 25,
        burst_interval: DurationMs(4000),
        varies_consent: false,
        faults: faults.to_vec(),
        fault_interval: DurationMs(1000),
        fault_rates,
        tick_interval: DurationMs(150),
        max_entry_bytes: 1 << 20,
        snapshot_bytes: 1 << 20,
    }
}

fn assert_mutation_detected(
    invariant: Invariant,
    faults: &[Fault],
    fault_rates: NetworkFaultRates,
    expected_guarantees: &[Guarantee],
) {
    let scenario = build_small_scenario(faults, fault_rates);
    assert_detected_in_scenario(invariant, &scenario, expected_guarantees);
}

fn assert_detected_in_scenario(
    invariant: Invariant,
    scenario: &Scenario,
    expected_guarantees: &[Guarantee],
) {
    let run_seed = |seed| run_scenario(scenario.clone(), Rng::with_seed(seed), None);
    let is_detected = |&seed: &u64| {
        let result = invariant.run_with_invariant_disabled(|| run_seed(seed));
        result.is_err_and(|violation| expected_guarantees.contains(&violation.guarantee))
    };
    let seed = (0..100).find(is_detected).expect("a checker notices");
    assert_eq!(run_seed(seed).err(), None, "seed {seed} passes with the rule whole");
}

#[test]
fn disabling_resend_leaves_job_unfinished() {
    assert_mutation_detected(Invariant::Resend, &[], LOSSY_NETWORK, &[Liveness]);
}

#[test]
fn accepting_grant_without_open_claim_runs_job_twice() {
    assert_mutation_detected(Invariant::OpenClaim, &[], DUPLICATING_NETWORK, &[AtMostOnce]);
}

#[test]
fn granting_altered_request_overallocates_node() {
    assert_mutation_detected(Invariant::SameRequest, &[], RELIABLE_NETWORK, &[NoOverbooking]);
}

#[test]
fn non_durable_delete_lets_job_keep_running() {
    assert_mutation_detected(
        Invariant::DurableFlags,
        &[],
        RELIABLE_NETWORK,
        &[CommandOrdering, Liveness],
    );
}

#[test]
fn ending_attempt_on_unreachable_node_kills_or_reruns_healthy_job() {
    assert_mutation_detected(
        Invariant::AgentConfirmsExit,
        &[PartitionHost],
        RELIABLE_NETWORK,
        &[NoSpuriousRerun, AtMostOnce],
    );
}

#[test]
fn start_without_start_intent_runs_job_twice() {
    assert_mutation_detected(Invariant::StartIntent, &[Reboot], DUPLICATING_NETWORK, &[AtMostOnce]);
}

#[test]
fn rerun_before_lease_expiry_runs_job_twice() {
    assert_mutation_detected(
        Invariant::Lease,
        &[PartitionHost, PartitionSite],
        RELIABLE_NETWORK,
        &[AtMostOnce],
    );
}

#[test]
fn requeueing_lost_job_starts_it_twice() {
    assert_mutation_detected(
        Invariant::LostAttemptEndsJob,
        &[Reboot],
        RELIABLE_NETWORK,
        &[AtMostOnce],
    );
}

#[test]
fn ids_without_epoch_collide_after_restore() {
    assert_mutation_detected(
        Invariant::Epochs,
        &[Restore],
        DUPLICATING_NETWORK,
        &[AtMostOnce, Liveness, ExitStatus],
    );
}

#[test]
fn restored_origin_without_peer_query_runs_job_twice() {
    assert_mutation_detected(
        Invariant::RestoredOrigin,
        &[Restore],
        RELIABLE_NETWORK,
        &[AtMostOnce],
    );
}

#[test]
fn restored_executor_reporting_not_started_runs_job_twice() {
    assert_mutation_detected(
        Invariant::RestoredExecutor,
        &[RestoreAfterGrant],
        RELIABLE_NETWORK,
        &[AtMostOnce],
    );
}

#[test]
fn ignoring_peer_version_sends_unreadable_job() {
    assert_mutation_detected(Invariant::PeerVersion, &[], RELIABLE_NETWORK, &[FormatVersions]);
}

#[test]
fn origin_timeout_before_lease_expiry_stops_healthy_job() {
    assert_mutation_detected(Invariant::Lease, &[], LOSSY_NETWORK, &[NoSpuriousRerun]);
}

#[test]
fn tasks_sharing_directory_read_wrong_input() {
    assert_mutation_detected(Invariant::PrivateDirectory, &[], RELIABLE_NETWORK, &[InputIsolation]);
}

#[test]
fn stage_out_without_origin_commit_allows_rerun() {
    assert_mutation_detected(Invariant::CommitBeforeStageOut, &[], RELIABLE_NETWORK, &[CommitOnce]);
}

#[test]
fn unprotected_late_stage_out_overwrites_resubmitted_result() {
    assert_mutation_detected(
        Invariant::PreserveChangedFiles,
        &[DeclareNodeLost, DeclarePeerLost],
        RELIABLE_NETWORK,
        &[CommitOnce],
    );
}

#[test]
fn hold_after_one_failed_launch_misattributes_node_fault() {
    assert_mutation_detected(
        Invariant::RetryOnOtherNode,
        &[FailNodeLaunches],
        RELIABLE_NETWORK,
        &[FailureIsolation],
    );
}

#[test]
fn ignoring_queue_consent_or_site_list_offers_job_to_forbidden_site() {
    let mut scenario = build_small_scenario(&[], RELIABLE_NETWORK);
    (scenario.varies_consent, scenario.sites[1].version) = (true, Version::CURRENT);
    for invariant in [Invariant::QueueConsent, Invariant::SiteSelection] {
        assert_detected_in_scenario(invariant, &scenario, &[Consent]);
    }
}

#[test]
fn counting_exclusive_job_by_request_exceeds_lending_limit() {
    let mut scenario = build_small_scenario(&[], RELIABLE_NETWORK);
    scenario.sites[1].lending.percent = Some(50);
    assert_detected_in_scenario(Invariant::LendingLimit, &scenario, &[LendingLimits]);
}
