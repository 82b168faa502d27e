//! Tests of node selection, and of the reasons reported when no node fits.

use hansa_model::{DurationMs, Resources, TimestampMs, codec};
use hansa_scheduler::{PendingReason, QueueCapacity};

use crate::harness::{SchedulerHarness, parse_class, parse_policy};

fn get_decoded_capacity(site: &SchedulerHarness) -> QueueCapacity {
    let capacity =
        site.scheduler.get_queue_capacity(site.now, &"q".parse().expect("valid node name"));
    codec::decode(&codec::encode(&capacity)).expect("encoded queue capacity decodes")
}

#[test]
fn heterogeneous_chunks_are_placed_in_one_node_group() {
    let nodes = "10:ncpus=16:mem=32gb:infiniband=a+10:ncpus=16:mem=32gb:infiniband=b\
                 +ncpus=16:mem=64gb:infiniband=b";
    let mut site = SchedulerHarness::new("", nodes);
    let placement = site.submit_and_place("ncpus=1:mem=48gb+10:ncpus=16:mem=32gb place=infiniband");
    let other_nodes: Vec<_> = (11..=20).map(|node| format!("n{node}*1")).collect();
    assert_eq!(placement, format!("n21*1+{}", other_nodes.join("+")));
}

#[test]
fn placement_honors_pack_scatter_and_excl() {
    let create_site = || SchedulerHarness::new("", "ncpus=2+2:ncpus=4");
    assert_eq!(create_site().submit_and_place("3"), "n1*2+n2*1");
    assert_eq!(create_site().submit_and_place("2+1 place=pack"), "n2*2+n2*1");
    assert_eq!(create_site().submit_and_place("2+1 place=scatter"), "n1*1+n2*1+n3*1");
    let mut site = create_site();
    assert_eq!(site.submit_and_place("1"), "n1*1");
    assert_eq!(site.submit_and_place("1 place=excl"), "n2*1");
    assert_eq!(site.submit_and_place("2"), "n1*1+n3*1");
}

#[test]
fn consumable_resources_are_not_overallocated() {
    let mut site = SchedulerHarness::new(
        "resources.fpga.kind = 'counted'",
        "ncpus=9:ngpus=1:fpga=2:scratch_local=10gb",
    );
    for (request, name) in
        [("ngpus=1", "ngpus"), ("fpga=2", "fpga"), ("scratch_local=6gb", "scratch_local")]
    {
        let (first, second) = (site.submit_job(request), site.submit_job(request));
        assert_eq!(site.run_cycle(), [first]);
        assert_eq!(
            site.get_pending_status(second).reason,
            PendingReason::InsufficientResource(name.into())
        );
        assert_eq!(site.finish_job(first).run_cycle(), [second]);
    }
}

#[test]
fn node_rules_collectors_and_queues_select_nodes() {
    let rules = "queues.fast.nodes.resources.spec = 5
                 queues.third.nodes.names = ['*3']
                 [[nodes]]\nnames = ['n2']\nresources = { spec = 5.5, cluster = 'zia' }";
    let mut site = SchedulerHarness::new(rules, "3:ncpus=8");
    assert_eq!(site.submit_and_place("1 queue=fast"), "n2*1");
    assert_eq!(site.submit_and_place("1 queue=third"), "n3*1");
    assert_eq!(site.submit_and_place("cluster=^zia:host=^n3"), "n1*1");
    let job = site.submit_job("temperature=20");
    assert_eq!(
        (site.run_cycle(), site.format_pending_reason(job)),
        (vec![], "no node has temperature=20".into())
    );
    let collected = Resources::from([("temperature".into(), "21.5".into())]);
    site.scheduler.set_node_telemetry(&"n1".parse().unwrap(), 0, &collected);
    assert_eq!(site.run_cycle(), [job]);
}

#[test]
fn oversubscribed_node_allocates_cpus_by_configured_factor() {
    let mut site = SchedulerHarness::new("[[nodes]]\nnames = ['*']\noversubscribe = 3", "ncpus=2");
    assert_eq!(site.submit_and_place("ncpus=3"), "");
    site.submit_array("1", 10);
    assert_eq!(site.run_cycle().len(), 6);
}

#[test]
fn node_order_follows_node_choice_policy() {
    for (node_choice, expected) in
        [("pack", "n1 n1 n1"), ("round_robin", "n1 n2 n3"), ("least_load", "n2 n3 n2")]
    {
        let mut site = SchedulerHarness::new(
            &format!("scheduling.node_choice = '{node_choice}'"),
            "3:ncpus=4",
        );
        site.scheduler.set_node_telemetry(&"n1".parse().unwrap(), 350, &Resources::new());
        assert_eq!(
            [0; 3].map(|_| site.submit_and_place("1").replace("*1", "")).join(" "),
            expected
        );
    }
}

#[test]
fn round_robin_advances_only_on_new_allocation() {
    let mut site = SchedulerHarness::new("scheduling.node_choice = 'round_robin'", "2:ncpus=4");
    assert_eq!([site.submit_and_place("1"), site.submit_and_place("1")], ["n1*1", "n2*1"]);
    // Simulates the first job's node reporting that the job has started.
    site.scheduler.set_allocation_end(site.running[0].0.allocation, TimestampMs::from_secs(101));
    assert_eq!(site.submit_and_place("1"), "n1*1");
}

#[test]
fn admin_slot_is_usable_on_full_node_in_maintenance() {
    let mut site = SchedulerHarness::new("", "ncpus=2");
    assert_eq!(site.submit_and_place("1 place=excl"), "n1*1");
    site.set_maintenance("n1", 0, None);
    let remote_class = parse_class("1 queue=admin user=eva@far");
    site.scheduler.set_advert(&remote_class, 1, site.now, site.now);
    assert!(site.collect_starts().is_empty());
    assert_eq!(site.submit_and_place("1 queue=admin"), "n1*1");
    assert_eq!(site.submit_and_place("1 queue=admin"), "");
}

#[test]
fn maintenance_queue_node_is_excluded_from_other_queues() {
    let mut site = SchedulerHarness::new("", "2:ncpus=1");
    let maintenance_job = site.submit_job("1 queue=repair");
    assert_eq!(site.get_pending_status(maintenance_job).reason, PendingReason::NoMaintenanceNode);
    site.set_maintenance("n1", 0, None);
    site.update_node("n1", |node| node.is_in_maintenance_queue = true);
    assert_eq!(site.run_cycle(), [maintenance_job]);
    assert_eq!(site.finish_job(maintenance_job).submit_and_place("1"), "n2*1");
    assert_eq!(site.submit_and_place("1"), "");
}

#[test]
fn single_user_node_runs_only_that_users_jobs() {
    let mut site = SchedulerHarness::new("", "20:ncpus=1");
    for node in 1..=20 {
        site.update_node(&format!("n{node}"), |info| info.hardware.only_user = "bob".parse().ok());
    }
    let ann_job = site.submit_job("1");
    assert_eq!(site.submit_and_place("1 user=bob"), "n1*1");
    assert_eq!(
        site.get_pending_status(ann_job).reason,
        PendingReason::Account("ann".parse().unwrap())
    );
}

#[test]
fn queue_capacity_and_planner_report_same_reason() {
    let limits = "resources.matlab = { kind = 'licence', total = 2 }";
    let mut site =
        SchedulerHarness::new(limits, "2:ncpus=4:mem=8gb:cluster=a+ncpus=2:mem=16gb:cluster=b");
    for (request, expected) in [
        ("ncpus=5", "a chunk requests ncpus=5, and the maximum on a suitable node is 4"),
        ("ncpus=4:mem=9gb", "no node has ncpus=4:mem=9gb"),
        ("3:ncpus=4", "the request has 3 chunks, and the suitable nodes have capacity for 2"),
        ("cluster=c:cl_x=False", "no node has cluster=c"),
        (
            "3 place=scatter place=cluster",
            "the chunks do not fit together on the nodes with the requested placement",
        ),
        ("1 matlab=3", "the request exceeds the limit for the site, which is 2 matlab"),
        ("1 ansys=1", "resource ansys is not defined at this site"),
        ("spec=fast", "spec: \"fast\" is not a valid minimum value: expected a number or a size"),
    ] {
        let job = site.submit_job(request);
        let reason = get_decoded_capacity(&site)
            .check_request_fits(&parse_class(request).class.request)
            .unwrap_err();
        assert!(reason.is_permanent());
        assert_eq!(
            (reason.to_string(), site.format_pending_reason(job)),
            (expected.into(), expected.into())
        );
    }
    assert_eq!(site.submit_and_place("2:ncpus=4+mem=16gb"), "n1*1+n2*1+n3*1");
}

#[test]
fn queue_capacity_is_compact_stable_and_includes_down_nodes() {
    let mut site = SchedulerHarness::new("", "500:ncpus=4");
    let all_nodes_class = parse_class("500:ncpus=4 walltime=10h");
    site.update_node("n1", |node| node.is_available = false);
    site.set_maintenance("n2", 7200, None);
    let initial_capacity = get_decoded_capacity(&site);
    assert!(codec::encode(&initial_capacity).len() < 300);
    assert_eq!(initial_capacity, get_decoded_capacity(site.set_time(600)));
    assert_eq!(initial_capacity.check_request_fits(&all_nodes_class.class.request), Ok(()));
    assert_eq!(
        initial_capacity.check_request_schedulable(&all_nodes_class.class.request),
        Err(PendingReason::MaintenanceDeadline)
    );
    assert_eq!(
        initial_capacity.check_request_schedulable(
            &parse_class("500:ncpus=4:host=^x walltime=1h").class.request
        ),
        Ok(())
    );
    assert!(
        QueueCapacity::default().is_unknown()
            && QueueCapacity::default().check_request_fits(&all_nodes_class.class.request).is_err()
    );
}

#[test]
fn start_decision_lists_adverts_that_fit_its_allocation() {
    let mut site = SchedulerHarness::new("scheduling.order = 'arrival'", "ncpus=4");
    let adverts =
        ["ncpus=4", "ncpus=2 walltime=50", "ncpus=2 walltime=200", "2:ncpus=2", "ncpus=1"];
    let adverts = adverts.map(|request| parse_class(&format!("{request} user=eva@far")));
    for (queued_at, advert) in (0..).zip(&adverts) {
        site.scheduler.set_advert(advert, 1, TimestampMs(queued_at), TimestampMs(queued_at));
    }
    let [start] = &site.collect_starts()[..] else {
        panic!("expected exactly one start, which fills the node")
    };
    assert_eq!(start.alternatives, [adverts[1].id, adverts[4].id]);
    let check_advert = |site: &SchedulerHarness, index: usize| {
        site.scheduler.check_placement(site.now, &adverts[index], &start.placement)
    };
    assert_eq!(check_advert(&site, 1), Err(PendingReason::PlacementInvalid));
    site.scheduler.release_allocation(start.allocation, None);
    assert_eq!(
        (check_advert(&site, 1), check_advert(&site, 3)),
        (Ok(()), Err(PendingReason::PlacementInvalid))
    );
}

#[test]
fn new_policy_accounts_for_running_jobs() {
    let mut site = SchedulerHarness::new("", "ncpus=4:fpga=1");
    assert_eq!(site.submit_and_place("fpga=1"), "n1*1");
    site.scheduler.set_policy(parse_policy("resources.fpga.kind = 'counted'"));
    assert_eq!(site.submit_and_place("fpga=1"), "");
    assert_eq!(site.finish_job(0).run_cycle(), [1]);
    let job = &site.running[0].0;
    assert_eq!(
        site.scheduler
            .compute_usage_charge(&job.mapped_class.class, &job.placement, DurationMs(7))
            .amount,
        7
    );
}

#[test]
fn retry_placement_avoids_node_with_overdue_job() {
    let mut site = SchedulerHarness::new("", "2:ncpus=1");
    assert_eq!(site.submit_and_place("1"), "n1*1");
    let (now, excluded) = (site.set_time(1_000_000).now, ["n2".parse().expect("valid node name")]);
    assert_eq!(site.scheduler.find_placement(now, &parse_class("1"), &excluded), None);
    assert!(site.scheduler.find_placement(now, &parse_class("1"), &[]).is_some());
}
