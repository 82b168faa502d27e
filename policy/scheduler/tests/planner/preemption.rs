//! Tests of victim selection and of the resumption of suspended jobs.

use std::collections::BTreeMap;

use hansa_model::policy::PreemptMode::{self, Checkpoint, Requeue, Suspend};
use hansa_model::{DurationMs, JobNumber, ReservationNumber, TimestampMs};
use hansa_property::{check_property, prop};
use hansa_scheduler::{AllocationId, CycleResult, PreemptionState};

use crate::harness::{SchedulerHarness, parse_class};

const RUNNING_STATE: PreemptionState = PreemptionState {
    can_suspend: true,
    can_checkpoint: false,
    can_requeue: true,
    frees_memory: false,
    unsaved_work_since: TimestampMs(0),
    pending_mode: None,
    suspended_remaining: None,
};

fn create_site(modes: &str, nodes: &str) -> SchedulerHarness {
    let rule =
        format!("queues.top = {{ priority = 1, preempt = {{ queues = ['q'], by = [{modes}] }} }}");
    SchedulerHarness::new(&rule, nodes)
}

impl SchedulerHarness {
    fn get_allocation_id(&self, job: u64) -> AllocationId {
        self.running
            .iter()
            .find(|entry| entry.0.job == Some(JobNumber(job)))
            .expect("the job is running")
            .0
            .allocation
    }

    fn set_preemption_state(&mut self, job: u64, preemption: PreemptionState) {
        self.scheduler.set_preemption_state(self.get_allocation_id(job), preemption);
    }

    fn start_job(&mut self, text: &str, preemption: PreemptionState) -> u64 {
        let job = self.submit_job(text);
        assert_eq!(self.run_cycle(), [job]);
        self.set_preemption_state(
            job,
            PreemptionState { unsaved_work_since: self.now, ..preemption },
        );
        job
    }

    fn suspend_job(&mut self, job: u64, remaining_seconds: u64) {
        self.set_preemption_state(
            job,
            PreemptionState {
                suspended_remaining: Some(DurationMs::from_secs(remaining_seconds)),
                ..RUNNING_STATE
            },
        );
    }

    fn run_required_cycle(&mut self) -> CycleResult {
        assert!(self.scheduler.needs_cycle(self.now));
        let result = self.scheduler.run_cycle(self.now, &self.decayed_usage);
        self.running.extend(result.starts.iter().map(|start| (start.clone(), self.now)));
        result
    }

    fn submit_and_get_victims(&mut self, text: &str) -> Vec<(u64, PreemptMode)> {
        self.submit_job(&format!("{text} queue=top"));
        let find_job = |site: &Self, allocation| {
            site.running.iter().find(|entry| entry.0.allocation == allocation)?.0.job.map(u64::from)
        };
        self.run_required_cycle()
            .preempted
            .iter()
            .filter_map(|&(allocation, mode)| Some((find_job(self, allocation)?, mode)))
            .collect()
    }
}

#[test]
fn freed_resources_go_to_preemptor_then_back_to_victims() {
    let mut site = create_site("'suspend'", "ncpus=2:mem=8gb");
    let victims = [(); 2].map(|()| site.start_job("1 walltime=1000", RUNNING_STATE));
    let pending_job = site.submit_job("1 walltime=5000 user=bob");
    assert_eq!(site.submit_and_get_victims("ncpus=2"), victims.map(|job| (job, Suspend)));
    assert!(site.format_pending_reason(3).contains("that it preempts"));

    site.suspend_job(victims[0], 1000);
    let result = site.run_required_cycle();
    assert!(result.starts.is_empty() && result.resumed.is_empty() && result.preempted.is_empty());
    site.suspend_job(victims[1], 1000);
    assert_eq!(site.run_cycle(), [3]);
    let result = site.set_time(50).finish_job(3).run_required_cycle();
    assert_eq!((result.resumed.len(), result.starts.len()), (2, 0));
    assert_eq!(site.get_estimated_start(pending_job), Some(1050));
}

#[test]
fn later_preempt_mode_is_used_only_if_earlier_is_insufficient() {
    let all_modes = "'suspend', 'checkpoint', 'requeue'";
    let checkpointable = PreemptionState { can_checkpoint: true, ..RUNNING_STATE };
    let non_requeueable = PreemptionState { can_requeue: false, ..RUNNING_STATE };
    let vm_job = PreemptionState { frees_memory: true, ..non_requeueable };
    for (modes, preemption, request, mode) in [
        (all_modes, checkpointable, "mem=2gb", Some(Suspend)),
        (all_modes, checkpointable, "mem=3gb", Some(Checkpoint)),
        (all_modes, checkpointable, "ngpus=1", Some(Checkpoint)),
        (all_modes, RUNNING_STATE, "mem=3gb", Some(Requeue)),
        (all_modes, non_requeueable, "mem=3gb", None),
        (all_modes, vm_job, "mem=8gb place=excl", Some(Suspend)),
        ("'requeue', 'suspend'", RUNNING_STATE, "1", Some(Requeue)),
        ("'requeue', 'suspend'", non_requeueable, "1", Some(Suspend)),
        ("'requeue'", non_requeueable, "1", None),
    ] {
        let mut site = create_site(modes, "ncpus=1:mem=8gb:ngpus=1");
        site.start_job("mem=6gb:ngpus=1", preemption);
        assert_eq!(
            site.submit_and_get_victims(request).first().map(|victim| victim.1),
            mode,
            "{modes} {preemption:?} {request}"
        );
    }
}

#[test]
fn victims_match_preempt_rule_and_exclude_reservation_jobs() {
    let policy = "queues.top = { kind = 'global', priority = 1, preempt.guests = true }";
    let mut site = SchedulerHarness::new(policy, "3:ncpus=1:mem=1gb");
    let reserved_class = parse_class("1 walltime=500");
    let placement = site.scheduler.place_reservation(
        site.now,
        &reserved_class.account,
        &reserved_class.class.request,
        site.now,
    );
    site.scheduler.add_reservation(
        ReservationNumber(7),
        &reserved_class.class.request,
        placement.expect("the reservation fits"),
        site.now,
    );
    site.start_job("1 queue=R7", RUNNING_STATE);
    site.start_job("1", RUNNING_STATE);
    let remote_job = site.start_job("1 user=bob@there", RUNNING_STATE);
    assert_eq!(site.submit_and_get_victims("2"), []);
    assert_eq!(site.submit_and_get_victims("1 user=cid@there"), [], "a remote job never preempts");
    assert_eq!(site.submit_and_get_victims("1 walltime=10"), [(remote_job, Suspend)]);
}

#[test]
fn job_is_not_suspended_if_resumption_overlaps_reservation() {
    for (start_delay, is_suspended) in [(0, true), (500, true), (1050, false), (2000, true)] {
        let mut site = create_site("'suspend'", "ncpus=2:mem=8gb");
        let victim = site.start_job("1 walltime=1000", RUNNING_STATE);
        let (reserved_class, start) =
            (parse_class("1 walltime=5000"), site.now + DurationMs::from_secs(start_delay));
        let request = &reserved_class.class.request;
        let placement =
            site.scheduler.place_reservation(site.now, &reserved_class.account, request, start);
        site.scheduler.add_reservation(
            ReservationNumber(7),
            request,
            placement.expect("the reservation fits"),
            start,
        );
        let request = if start_delay == 0 { "1 walltime=100" } else { "1:ncpus=2 walltime=100" };
        let expected = Vec::from_iter(is_suspended.then_some((victim, Suspend)));
        assert_eq!(
            site.submit_and_get_victims(request),
            expected,
            "a reservation in {start_delay} s"
        );
    }
}

#[test]
fn suspend_and_resume_never_overlap_maintenance() {
    let mut site = create_site("'suspend'", "ncpus=1:mem=8gb");
    let victim =
        site.start_job("1 walltime=1000", PreemptionState { can_requeue: false, ..RUNNING_STATE });
    site.set_maintenance("n1", 1050, Some(2000));
    assert_eq!(site.submit_and_get_victims("1 walltime=100"), []);
    site.scheduler.set_pending_job(&site.jobs[1], JobNumber(1), site.now, 0);
    assert_eq!(site.submit_and_get_victims("1 walltime=40"), [(victim, Suspend)]);

    let suspended_remaining = Some(DurationMs::from_secs(1000));
    site.set_preemption_state(
        victim,
        PreemptionState { suspended_remaining, can_requeue: false, ..RUNNING_STATE },
    );
    assert_eq!(site.run_cycle(), [2]);
    assert!(site.set_time(60).finish_job(2).run_required_cycle().resumed.is_empty());
    assert_eq!(site.scheduler.get_next_wake_time(), Some(TimestampMs::from_secs(2000)));
    assert_eq!(site.set_time(2000).run_required_cycle().resumed, [site.get_allocation_id(victim)]);
}

#[test]
fn suspended_job_resumes_before_jobs_that_cannot_preempt_it() {
    let policy = "queues.top = { priority = 1, preempt.queues = ['q'] }
                  queues.low = { priority = -1, preempt.guests = true }";
    let mut site = SchedulerHarness::new(policy, "ncpus=1:mem=8gb");
    let victim = site.start_job("1", RUNNING_STATE);
    site.submit_job("1 queue=low");
    site.suspend_job(victim, 100);
    let result = site.run_required_cycle();
    assert_eq!((result.resumed.len(), result.starts.len()), (1, 0));
}

#[test]
fn job_needing_suspended_jobs_memory_does_not_block_resume() {
    let mut site = create_site("'suspend'", "ncpus=1:mem=8gb");
    let victim = site.start_job("mem=5gb walltime=600", RUNNING_STATE);
    site.update_node("n1", |node| node.is_reachable = false);
    site.suspend_job(victim, 600);
    site.submit_job("mem=6gb queue=top");
    assert!(site.run_required_cycle().resumed.is_empty());
    site.set_time(10).update_node("n1", |node| node.is_reachable = true);
    assert_eq!(site.run_required_cycle().resumed.len(), 1);
}

#[test]
fn jobs_with_zero_remaining_time_resume_sequentially() {
    let mut site = create_site("'suspend'", "ncpus=1:mem=8gb");
    let first = site.start_job("1", RUNNING_STATE);
    site.submit_job("1 queue=top");
    site.suspend_job(first, 0);
    assert_eq!(site.run_cycle(), [1]);
    site.suspend_job(1, 0);
    assert_eq!(site.run_required_cycle().resumed.len(), 1);
}

#[test]
fn multi_chunk_job_uses_free_resources_before_preempting() {
    let mut site = create_site("'requeue'", "3:ncpus=4:mem=8gb");
    let jobs: Vec<u64> =
        (0..9).map(|second| site.set_time(second).start_job("1", RUNNING_STATE)).collect();
    assert_eq!(
        site.set_time(20).submit_and_get_victims("5"),
        [(jobs[7], Requeue), (jobs[8], Requeue)]
    );
}

/// Compares the selected victims with a brute-force search over all job subsets of every node.
#[test]
fn selected_victims_are_minimum_cost_set() {
    let mut preempted_count = 0;
    let running_jobs = prop::collection::vec((1..5_u64, 1..8_u64), 30);
    check_property(300, (running_jobs, 1..=8_u64, 1..=16_u64), |(running_jobs, cpus, mem)| {
        let mut site = create_site("'requeue'", "3:ncpus=8:mem=16gb");
        // By node: each job's number, CPU count, memory in GB and start time.
        let mut nodes = BTreeMap::<_, Vec<[u64; 4]>>::new();
        for (second, (cpus, mem)) in (0..).zip(running_jobs) {
            let job = site.jobs.len() as u64;
            let node = site.set_time(second).submit_and_place(&format!("ncpus={cpus}:mem={mem}gb"));
            site.scheduler.set_pending_job(&site.jobs[job as usize], JobNumber(job), site.now, 0);
            if !node.is_empty() {
                site.set_preemption_state(
                    job,
                    PreemptionState { unsaved_work_since: site.now, ..RUNNING_STATE },
                );
                nodes.entry(node).or_default().push([job, cpus, mem, second.unsigned_abs()]);
            }
        }
        let get_lost_work = |job: &[u64; 4]| job[1] * (40 - job[3] + 1) * 4 + 1;
        let get_set_cost = |jobs: &Vec<[u64; 4]>, set: u32| {
            let (removed, remaining): (Vec<_>, Vec<_>) =
                (0..).zip(jobs).partition(|(index, _)| set >> index & 1 == 1);
            let sum_used = |field: usize| remaining.iter().map(|(_, job)| job[field]).sum::<u64>();
            (sum_used(1) + cpus <= 8 && sum_used(2) + mem <= 16)
                .then(|| removed.iter().map(|entry| get_lost_work(entry.1)).sum::<u64>())
        };
        let set_costs = nodes
            .values()
            .flat_map(|jobs| (0..1 << jobs.len()).filter_map(|set| get_set_cost(jobs, set)));
        let min_cost = set_costs.min();

        let victims =
            site.set_time(40).submit_and_get_victims(&format!("ncpus={cpus}:mem={mem}gb"));
        let chosen = nodes.values().flatten().filter(|job| victims.contains(&(job[0], Requeue)));
        assert_eq!(Some(chosen.map(get_lost_work).sum()), min_cost);
        for victim in &victims {
            site.finish_job(victim.0);
        }
        preempted_count += victims.len();
        assert!(
            victims.is_empty() || site.run_cycle().len() == 1,
            "the preempting job does not start"
        );
    });
    assert!(preempted_count > 300, "only {preempted_count} jobs were preempted");
}
