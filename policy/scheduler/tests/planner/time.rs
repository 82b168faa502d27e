//! Tests of backfill, maintenance windows, reservations, dedicated time, limits and licences.

use hansa_model::{DurationMs, ReservationNumber, StartKind, TimestampMs};
use hansa_scheduler::PendingReason;

use crate::harness::{SchedulerHarness, parse_class};

/// Creates a 4-CPU site and submits five jobs: 2 CPUs for 100 s, 3 CPUs, `third_request`, a long
/// job and a short job.
fn create_backfill_site(backfill: &str, third_request: &str) -> SchedulerHarness {
    let policy = format!("[scheduling]\norder = 'arrival'\nbackfill = {backfill}");
    let mut site = SchedulerHarness::new(&policy, "ncpus=4");
    for request in ["ncpus=2", "ncpus=3", third_request, "1 walltime=300", "1 walltime=50"] {
        site.submit_job(request);
    }
    site
}

#[test]
fn backfill_depth_sets_number_of_protected_jobs() {
    assert_eq!(create_backfill_site("'none'", "ncpus=4").run_cycle(), [0]);
    assert_eq!(create_backfill_site("'easy'", "ncpus=4").run_cycle(), [0, 3, 4]);
    assert_eq!(create_backfill_site("2", "ncpus=4").run_cycle(), [0, 4]);
    assert_eq!(create_backfill_site("'conservative'", "ncpus=4").run_cycle(), [0, 4]);
    assert_eq!(create_backfill_site("'easy'", "ncpus=4 reserve=y").run_cycle(), [0, 4]);
}

#[test]
fn status_reports_start_kind_and_estimated_starts() {
    let mut site = create_backfill_site("'conservative'", "ncpus=4");
    let get_start_kinds = |site: &mut SchedulerHarness| {
        site.collect_starts().iter().map(|start| start.kind).collect::<Vec<_>>()
    };
    assert_eq!(get_start_kinds(&mut site), [StartKind::InOrder, StartKind::Backfilled]);
    assert_eq!([1, 2, 3].map(|job| site.get_estimated_start(job)), [100, 200, 300].map(Some));
    assert_eq!(
        site.get_pending_status(1).reason,
        PendingReason::InsufficientResource("ncpus".into())
    );
    assert_eq!(site.get_pending_status(3).reason, PendingReason::WouldDelay);
    assert_eq!(
        get_start_kinds(site.set_time(60).finish_job(0).finish_job(4)),
        [StartKind::Reserved]
    );
    assert_eq!(site.get_estimated_start(3), Some(260));
}

#[test]
fn advert_gets_start_estimate_and_reserves_only_if_allowed() {
    for (can_reserve, expects_backfill) in [(false, true), (true, false)] {
        let mut site = SchedulerHarness::new("scheduling.order = 'arrival'", "ncpus=2");
        site.submit_and_place("1");
        let remote_class = parse_class("ncpus=2 user=eva@far");
        site.scheduler.set_advert(&remote_class, 1, TimestampMs(-1), TimestampMs(-1));
        site.scheduler.set_can_reserve(remote_class.id, can_reserve);
        site.submit_job("1 walltime=200");
        let result = site.scheduler.run_cycle(site.now, &site.decayed_usage);
        assert_eq!(result.start_estimates[0], (remote_class.id, TimestampMs::from_secs(100)));
        assert_eq!(result.starts.len(), usize::from(expects_backfill));
    }
}

#[test]
fn jobs_avoid_maintenance_and_window_end_triggers_cycle() {
    let mut site = SchedulerHarness::new("", "ncpus=4");
    site.set_maintenance("n1", 100, Some(500));
    let (long_job, short_job) = (site.submit_job("1 walltime=101"), site.submit_job("1"));
    assert_eq!(site.run_cycle(), [short_job]);
    assert_eq!(
        site.format_pending_reason(long_job),
        "the job's walltime would cross the maintenance deadline of n1"
    );
    let allocation = site.running[0].0.allocation;
    assert!(matches!(
        site.scheduler.check_extension(site.now, allocation, DurationMs(1)),
        Err(PendingReason::Maintenance(_))
    ));
    assert_eq!(site.scheduler.get_next_wake_time(), Some(TimestampMs::from_secs(500)));
    assert_eq!(site.set_time(500).run_cycle(), [long_job]);
}

#[test]
fn overdue_job_keeps_its_allocation() {
    let mut site = SchedulerHarness::new("", "ncpus=1");
    site.submit_array("1", 2);
    assert_eq!(site.run_cycle().len(), 1);
    assert!(site.set_time(5000).run_cycle().is_empty());
    assert!(site.scheduler.get_next_wake_time() > Some(site.now));
    assert_eq!(site.finish_job(0).run_cycle().len(), 1);
}

#[test]
fn advance_reservation_runs_only_jobs_of_its_queue() {
    let mut site = SchedulerHarness::new("scheduling.reservations.max_ncpus = 3", "ncpus=4");
    let (ann, start) = ("ann".parse().unwrap(), TimestampMs::from_secs(200));
    let create_reservation = |site: &mut SchedulerHarness, number, request| {
        let request = &parse_class(request).class.request;
        let placement = site.scheduler.place_reservation(site.now, &ann, request, start)?;
        site.scheduler.add_reservation(ReservationNumber(number), request, placement, start);
        Ok(())
    };
    assert_eq!(
        create_reservation(&mut site, 1, "ncpus=4"),
        Err(PendingReason::ReservationTooManyCpus(3))
    );
    assert_eq!(create_reservation(&mut site, 1, "ncpus=3"), Ok(()));
    assert!(matches!(
        create_reservation(&mut site, 2, "ncpus=2"),
        Err(PendingReason::FreeLater(_))
    ));

    let exclusive_job = site.submit_job("1 queue=R1 place=excl");
    assert_eq!(
        site.get_pending_status(exclusive_job).reason,
        PendingReason::SharedReservation(ReservationNumber(1))
    );
    let reservation_job = site.submit_array("1 queue=R1", 4);
    let (long_job, short_job) =
        (site.submit_job("ncpus=2 walltime=201"), site.submit_job("ncpus=2 walltime=200"));
    assert_eq!(site.run_cycle(), [short_job]);
    assert_eq!(site.get_pending_status(long_job).reason, PendingReason::CrossesReservation);
    assert_eq!(
        site.get_pending_status(reservation_job).reason,
        PendingReason::AwaitsReservation(ReservationNumber(1))
    );
    let allocation = site.running[0].0.allocation;
    assert_eq!(
        site.scheduler.check_extension(site.now, allocation, DurationMs(1)),
        Err(PendingReason::CrossesReservation)
    );

    assert!(
        site.set_time(200).run_cycle().is_empty(),
        "the short job has not released its allocation yet"
    );
    assert_eq!(site.finish_job(short_job).run_cycle(), [reservation_job; 3]);
    site.scheduler.remove_reservation(ReservationNumber(1));
    assert!(
        site.run_cycle().is_empty(),
        "the removed reservation's jobs must keep their allocations"
    );
    assert_eq!(
        site.get_pending_status(reservation_job).reason,
        PendingReason::ReservationOver(ReservationNumber(1))
    );
    assert_eq!(site.finish_job(reservation_job).run_cycle(), [long_job]);
}

#[test]
fn dedicated_time_separates_its_queue_from_other_queues() {
    let policy = "queues.night = {}\n[[scheduling.dedicated]]
                  from = 1970-01-01T01:01:40+01:00\nlength = 200\nevery = 1000\nqueues = ['night']";
    let mut site = SchedulerHarness::new(policy, "ncpus=4");
    let [night_job, day_job, short_job] =
        ["1 queue=night", "1 walltime=101", "1"].map(|request| site.submit_job(request));
    assert_eq!(site.run_cycle(), [short_job]);
    assert_eq!(site.get_pending_status(day_job).reason, PendingReason::CrossesDedicatedTime);
    assert_eq!(site.set_time(100).finish_job(short_job).run_cycle(), [night_job]);
    let late_job = site.set_time(250).submit_job("1 queue=night");
    assert_eq!(site.get_estimated_start(late_job), Some(1100));
    assert_eq!(site.set_time(300).run_cycle(), [day_job]);
}

#[test]
fn limits_apply_per_user_and_limited_jobs_get_no_reservation() {
    let policy = "limits = [{ user = '*', max.ncpus = 3 }, { project = 'p', max.jobs = 1 }]
                  scheduling = { order = 'arrival', guests.lend_percent = 25 }";
    let mut site = SchedulerHarness::new(policy, "ncpus=8");
    let ann_job = site.submit_array("ncpus=2", 2);
    let bob_job = site.submit_array("1 user=bob project=p", 2);
    let remote_class = parse_class("1 user=eva@far");
    site.scheduler.set_advert(&remote_class, 5, site.now, site.now);
    assert_eq!(site.collect_starts().len(), 1 + 1 + 2);
    assert_eq!(site.format_pending_reason(ann_job), "the limit for user ann is 3 ncpus at a time");
    assert_eq!(site.format_pending_reason(bob_job), "the limit for project p is 1 jobs at a time");
    let remote_status = site.scheduler.get_last_pending_status(remote_class.id).unwrap();
    assert_eq!(
        remote_status.reason.to_string(),
        "the limit for all remote jobs is 2 ncpus at a time"
    );
    assert_eq!(site.submit_and_place("ncpus=3 user=cid walltime=999"), "n1*1");
    site.scheduler.set_class_blocked(site.jobs[0].id, true);
    assert!(site.finish_job(ann_job).run_cycle().is_empty());
    assert_eq!(site.get_pending_status(ann_job).reason, PendingReason::GridLimit);
}

#[test]
fn licence_margin_accounts_for_pending_checkouts() {
    let policy = "resources.matlab = { kind = 'licence', probe = ['/probe'], margin = 20, probe_every = 10 }";
    let mut site = SchedulerHarness::new(policy, "ncpus=8");
    let jobs = site.submit_array("1 matlab=2", 3);
    assert_eq!(
        site.get_pending_status(jobs).reason,
        PendingReason::LicenceUnknown("matlab".into())
    );
    site.scheduler.set_free_licences(&"matlab".into(), Some(3));
    assert_eq!(site.run_cycle().len(), 1);
    assert_eq!(site.get_pending_status(jobs).reason, PendingReason::Licence("matlab".into()));
    assert_eq!(site.scheduler.get_next_wake_time(), Some(TimestampMs::from_secs(30)));
    assert_eq!(
        site.set_time(30).run_cycle().len(),
        1,
        "the probe still reports 3 free after the margin, so another job must start"
    );
}

#[test]
fn job_starts_before_maintenance_if_nodes_free_early() {
    let mut site = SchedulerHarness::new("", "ncpus=1");
    site.set_maintenance("n1", 150, None);
    let [first, second, too_long] =
        ["1", "1 user=bob", "1 walltime=151"].map(|request| site.submit_job(request));
    assert_eq!(site.run_cycle(), [first]);
    assert_eq!(
        site.get_pending_status(second),
        PendingReason::InsufficientResource("ncpus".into()).into()
    );
    assert_eq!(site.get_pending_status(too_long).reason, PendingReason::MaintenanceDeadline);
    assert_eq!(site.set_time(10).finish_job(first).run_cycle(), [second]);
}

#[test]
fn withdrawn_estimate_is_suppressed_until_job_set_changes() {
    let mut site = SchedulerHarness::new("scheduling.order = 'arrival'", "ncpus=1");
    site.submit_and_place("1");
    let [older_class, newer_class] = ["1 user=eva@far", "1 user=ida@far"].map(parse_class);
    site.scheduler.set_advert(&older_class, 1, TimestampMs(0), TimestampMs(0));
    site.scheduler.set_advert(&newer_class, 1, TimestampMs(1), TimestampMs(1));
    let count_estimates = |site: &mut SchedulerHarness, can_reserve| {
        site.scheduler.set_can_reserve(older_class.id, can_reserve);
        site.scheduler.run_cycle(site.now, &site.decayed_usage).start_estimates.len()
    };
    let counts =
        [0; 6].map(|_| (count_estimates(&mut site, false), count_estimates(&mut site, true)).0);
    assert_eq!(counts, [2, 2, 2, 2, 1, 1]);
    site.set_time(5).submit_job("1 user=bob");
    assert_eq!(count_estimates(&mut site, false), 3);
}
