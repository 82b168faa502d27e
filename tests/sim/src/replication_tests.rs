//! Scenario tests of one site's replicas, with no network faults and a real server's tick interval.

use hansa_api::UserRequest;
use hansa_model::{DurationMs, Epoch, TimestampMs};
use hansa_replica::{MembershipChange, Replica, ReplicaConfig, ReplicaStorage};

use crate::checks::Guarantee;
use crate::disk::MemoryDisk;
use crate::network::HostId;
use crate::scenario::{NetworkFaultRates, Scenario, SiteScenario};
use crate::simulator::Simulator;

fn start_site(replica_count: usize, seed: u64) -> Simulator {
    let scenario = Scenario {
        sites: vec![SiteScenario {
            lending: Default::default(),
            replica_count,
            node_count: 1,
            has_fencing: false,
            preempt_modes: &[],
            version: hansa_model::Version::CURRENT,
        }],
        fault_phase_duration: DurationMs::ZERO,
        job_count: 0,
        burst_interval: DurationMs::ZERO,
        varies_consent: false,
        faults: Vec::new(),
        fault_interval: DurationMs::ZERO,
        fault_rates: NetworkFaultRates::default(),
        tick_interval: ReplicaConfig::new(String::new(), 0).tick_interval,
        max_entry_bytes: 100,
        snapshot_bytes: 2000,
    };
    let mut simulator = Simulator::new(scenario, fastrand::Rng::with_seed(seed), None);
    simulator.set_up_grid().unwrap();
    simulator
}

impl Simulator {
    fn wait_until(&mut self, timeout: DurationMs, condition: impl Fn(&Self) -> bool) {
        let find_blocker =
            |simulator: &mut Self| (!condition(simulator)).then(|| "it did not happen".into());
        self.run_until(timeout, Guarantee::Liveness, find_blocker).unwrap();
    }

    fn submit_short_job(&mut self) -> usize {
        self.submit_job(self.create_basic_job(0, DurationMs(10)), false)
    }

    fn get_replica(&self, server: usize) -> &Replica<MemoryDisk> {
        self.servers[server].replica.as_ref().unwrap()
    }

    fn isolate_server(&mut self, server: usize) {
        self.isolate_hosts(vec![HostId::Server(server)], TimestampMs::NEVER, (true, true));
    }
}

#[test]
fn failover_takes_under_two_seconds_and_in_flight_submit_runs_once() {
    for seed in 0..10 {
        let mut simulator = start_site(if seed % 3 == 0 { 5 } else { 3 }, seed);
        let (leader, job) = (simulator.pick_leader(0).unwrap(), simulator.submit_short_job());
        simulator.run_for_duration(DurationMs(seed % 10)).unwrap();
        simulator.crash_server(leader);
        simulator.wait_until(DurationMs(1900), |simulator| simulator.iter_leaders(0).count() == 1);
        simulator.run_recovery_phase().unwrap();
        let name = &simulator.oracle.jobs[job].spec.name;
        assert_eq!(
            simulator.oracle.runs.iter().filter(|run| run.get_spec().name == *name).count(),
            1
        );
    }
}

#[test]
fn isolated_leader_sends_no_response_and_discards_uncommitted_state() {
    let mut simulator = start_site(3, 1);
    let leader = simulator.pick_leader(0).unwrap();
    simulator.run_for_duration(DurationMs(1000)).unwrap();
    let committed = simulator.get_replica(leader).get_site().take_snapshot().to_bytes();
    simulator.isolate_server(leader);
    simulator.send_user_request(0, "ann", UserRequest::Server, |simulator, _| {
        simulator.increment_counter("responses")
    });
    simulator.run_for_duration(DurationMs(10)).unwrap();
    let job = simulator.submit_short_job();
    simulator.run_for_duration(DurationMs(100)).unwrap();
    assert_ne!(simulator.get_replica(leader).get_site().take_snapshot().to_bytes(), committed);
    assert!(
        !simulator.counters.contains_key("responses") && simulator.oracle.jobs[job].id.is_none()
    );

    simulator.wait_until(DurationMs(2000), |simulator| !simulator.servers[leader].is_leader());
    assert!(simulator.counters["requests retried"] >= 2);
    assert_eq!(simulator.get_replica(leader).get_site().take_snapshot().to_bytes(), committed);
    simulator.run_recovery_phase().unwrap();
}

#[test]
fn backup_restores_only_committed_entries() {
    let mut simulator = start_site(3, 6);
    let (leader, acknowledged_job) =
        (simulator.pick_leader(0).unwrap(), simulator.submit_short_job());
    simulator.wait_until(DurationMs(1000), |simulator| {
        simulator.oracle.jobs[acknowledged_job].id.is_some()
    });
    simulator.run_for_duration(DurationMs(1000)).unwrap();
    simulator.isolate_server(leader);
    let committed = simulator.get_replica(leader).get_applied_index();
    simulator.submit_short_job();
    simulator.run_for_duration(DurationMs(100)).unwrap();
    let mut backup = simulator.get_replica(leader).get_storage().create_copy();
    let metadata = backup.read_metadata().unwrap();
    assert!(metadata.commit == committed && metadata.end.index > committed);

    let row_count = backup.get_history().other_row_count;
    hansa_replica::prepare_restored_storage(&mut backup, Epoch(0), TimestampMs(0)).unwrap();
    assert_eq!(
        backup.get_history().other_row_count,
        row_count + 1,
        "expected the restore's audit entry, and no verifier result of the second submit"
    );
    assert_eq!(backup.get_history().finished_jobs.len(), 1);
}

#[test]
fn lagging_replica_receives_history_through_store_transfer() {
    let mut simulator = start_site(3, 2);
    let follower = (simulator.pick_leader(0).unwrap() + 1) % 3;
    simulator.crash_server(follower);
    for _ in 0..60 {
        simulator.submit_short_job();
        simulator.run_for_duration(DurationMs(300)).unwrap();
    }
    assert_eq!(simulator.counters.get("store archives fetched"), None);
    simulator.run_recovery_phase().unwrap();
    assert!(simulator.counters["store archives fetched"] > 0);
    assert!(simulator.get_replica(follower).get_storage().get_history().finished_jobs.len() >= 60);
}

#[test]
fn log_is_compacted_while_leader_has_uncommitted_entries() {
    let mut simulator = start_site(3, 3);
    let leader = simulator.pick_leader(0).unwrap();
    simulator.run_for_duration(DurationMs(1000)).unwrap();
    let initial_index = simulator.get_replica(leader).get_applied_index();
    for _ in 0..600 {
        simulator.submit_short_job();
        simulator.run_for_duration(DurationMs(2)).unwrap();
    }
    assert!(
        simulator.get_replica(leader).get_storage().read_metadata().unwrap().start.index
            > initial_index
    );
}

#[test]
fn removed_leader_transfers_leadership_first() {
    let mut simulator = start_site(3, 4);
    let leader = simulator.pick_leader(0).unwrap();
    let id = simulator.get_replica(leader).get_id();
    simulator.change_members(leader, MembershipChange::Remove(id), None);
    simulator.wait_until(DurationMs(300), |simulator| {
        simulator.iter_leaders(0).any(|other| other != leader)
    });

    let successor = simulator.pick_leader(0).unwrap();
    simulator.change_members(successor, MembershipChange::Remove(id), None);
    simulator.wait_until(DurationMs(300), |simulator| {
        simulator.counters.contains_key("replicas removed")
    });
    simulator.wait_until(DurationMs(5000), |simulator| simulator.has_all_voters(0));
    assert_eq!(simulator.get_replica(leader).get_id(), hansa_model::ReplicaId(4));
    simulator.run_recovery_phase().unwrap();
}

#[test]
fn replica_removal_is_rejected_if_quorum_would_be_lost() {
    let mut simulator = start_site(3, 5);
    let leader = simulator.pick_leader(0).unwrap();
    simulator.crash_server((leader + 1) % 3);
    simulator.run_for_duration(DurationMs(2000)).unwrap();
    let healthy = simulator.get_replica((leader + 2) % 3).get_id();
    simulator.change_members(leader, MembershipChange::Remove(healthy), None);
    simulator.run_for_duration(DurationMs(2000)).unwrap();
    assert!(simulator.get_replica(leader).get_members().contains_key(&healthy));
    assert!(simulator.servers[leader].is_leader());
}
