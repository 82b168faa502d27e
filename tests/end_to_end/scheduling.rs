//! Resources, limits, fairshare and reservations with real processes. Backfill, maintenance windows
//! and admin slots are tested in `backfill_and_maintenance.rs`.

use hansa_tests::json::{FairshareEntry, JobState};
use hansa_tests::{Grid, Site, wait_until};

fn run_job_and_get_nodes(site: &Site, options: &[&str]) -> Vec<String> {
    let job = site.wait_for_completion(&site.submit_job(options, "true"));
    assert_eq!(job.exit_status, Some(0), "{job:#?}");
    job.nodes
}

#[test]
fn chunks_are_placed_by_resources_and_placement_spec() {
    let policy = "resources.brno.kind = 'boolean'
        queues.fast.nodes.resources.spec = 5
        nodes = [
            { names = ['*-n1'], resources = { cluster = 'adan', infiniband = 'a', spec = 4.8 } },
            { names = ['*-n2', 'fat'], resources = { cluster = 'zia', infiniband = 'b', brno = true } },
            { names = ['*-n2'], resources = { spec = 5.1 } },
            { names = ['fat'], resources = { arch = 'ppc64le' } },
        ]";
    let grid = Grid::builder().with_nodes(2).with_cpus(2).with_policy(policy).start_grid();
    let site = grid.get_site(1);
    site.add_node("fat", &["--cpus", "1", "--mem", "64gb"]);
    let place_job = |select: &str, placement| {
        run_job_and_get_nodes(site, &["-l", &format!("select={select}"), "-l", placement])
    };

    assert_eq!(place_job("1:mem=48gb+1:ncpus=2", "place=group=infiniband"), ["fat", "site1-n2"]);
    assert_eq!(place_job("3:ncpus=1", "place=scatter").len(), 3);
    assert_eq!(place_job("2:ncpus=1:brno=True", "place=pack"), ["site1-n2"]);
    for select in ["1:cluster=^zia", "1:cl_zia=False", "1:brno=False", "1:host=site1-n1"] {
        assert_eq!(place_job(select, "place=free"), ["site1-n1"], "{select}");
    }
    assert_eq!(place_job("1:spec=4.9", "place=free"), ["site1-n2"]);
    assert_eq!(run_job_and_get_nodes(site, &["-q", "fast"]), ["site1-n2"]);
    assert_eq!(place_job("1:arch=ppc64le", "place=free"), ["fat"]);
    assert_eq!(
        place_job(&format!("1:cluster=zia:arch={}", std::env::consts::ARCH), "place=free"),
        ["site1-n2"]
    );

    let barrier = grid.create_barrier("whole");
    site.submit_job(&["-l", "select=1:cluster=adan,place=excl"], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    let second_job = site.submit_job(&["-l", "select=1:cluster=adan"], "true");
    site.wait_for_pending_reason(&second_job, "too little ncpus");
    barrier.release_jobs();
    site.wait_for_completion(&second_job);
}

#[test]
fn job_fitting_only_peer_waits_there_for_gpus_and_scratch() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("first"));
    let scratch = format!("scratch_ssd={}", executor.get_work_directory().display());
    executor.merge_policy(
        "[[nodes]]\nnames = ['gpu']
         resources = { gpu_mem = '40gb', gpu_cap = 'sm_80', scratch_ssd = '10mb' }",
    );
    executor
        .add_node("gpu", &["--cpus", "4", "--mem", "8gb", "--gpus", "1", "--scratch", &scratch]);
    origin.wait_for_peer("site2", |site| site.nodes == 2);

    let gpu_and_scratch_request =
        "select=1:ngpus=1:gpu_mem=16gb:gpu_cap=compute_70:scratch_ssd=6mb";
    let first_job = origin.submit_job(
        &["-l", gpu_and_scratch_request],
        &format!("test -d \"$SCRATCHDIR\" && {{ {barrier}; }}"),
    );
    barrier.wait_for_arrivals(1);
    let pending_requests =
        [("select=1:ngpus=1", "ngpus"), ("select=1:scratch_ssd=6mb", "scratch_ssd")];
    let pending_jobs = pending_requests.map(|(select, missing_resource)| {
        let id = origin.submit_job(&["-l", select], "true");
        let explanation =
            origin.wait_for_pending_reason(&id, &format!("too little {missing_resource}"));
        assert!(
            explanation.estimated_start.is_some() && explanation.sites.len() == 2,
            "{explanation:#?}"
        );
        id
    });
    let error_message = origin
        .build_qsub_command(&["-l", "select=1:ngpus=1:gpu_mem=41gb"], "true")
        .expect_failure();
    assert!(error_message.contains("site2: no node has gpu_mem=41gb"), "{error_message}");
    barrier.release_jobs();
    for id in pending_jobs.iter().chain([&first_job]) {
        assert_eq!(origin.wait_for_completion(id).nodes, ["gpu"]);
    }
}

#[test]
fn oversubscribed_nodes_are_selected_round_robin() {
    let policy = "scheduling.node_choice = 'round_robin'
                  nodes = [{ names = ['*'], oversubscribe = 2 }]";
    let grid = Grid::builder().with_nodes(2).with_cpus(1).with_policy(policy).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("all"));
    let ids = [0; 5].map(|_| site.submit_job(&[], &barrier.to_string()));
    barrier.wait_for_arrivals(4);
    let nodes = [0, 1, 2, 3].map(|index| site.wait_until_running(&ids[index]).nodes);
    assert!(nodes[0] != nodes[1] && nodes[..2] == nodes[2..], "{nodes:?}");
    site.wait_for_pending_reason(&ids[4], "too little ncpus");
}

#[test]
fn job_waits_for_licenses_in_use_outside_grid() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("licensed"));
    let free_count_file = site.write_file("free", "0\n");
    site.merge_policy(&format!(
        "[resources.matlab]\nkind = 'licence'\nprobe = ['/bin/cat', '{free_count_file}']\nprobe_every = 1"
    ));
    let ids = [0; 2].map(|_| site.submit_job(&["-l", "matlab=2"], &barrier.to_string()));
    site.wait_for_pending_reason(&ids[0], "waits for matlab licences");
    site.write_file("free", "3\n");
    assert_eq!(barrier.wait_for_arrivals(1), ids[..1]);
    site.wait_for_pending_reason(&ids[1], "waits for matlab licences");
    barrier.release_jobs();
    assert_eq!(site.wait_for_completion(&ids[1]).exit_status, Some(0));
}

#[test]
fn limits_are_enforced_per_site_and_grid_wide() {
    let grid = Grid::builder().with_sites(2).with_cpus(4).start_grid();
    let (origin, executor, barrier) =
        (grid.get_site(1), grid.get_site(2), grid.create_barrier("all"));
    origin.merge_policy(
        "limits = [{ project = '*', max.ncpus = 1 }]\nqueues.grid.grid_limit.jobs = 4",
    );
    executor.merge_policy("scheduling.guests.lend_percent = 50");
    let submit_to_project = |project| origin.submit_job(&["-P", project], &barrier.to_string());
    let ids = ["a"; 4].map(submit_to_project);
    let running_ids = barrier.wait_for_arrivals(3);
    let pending_job = ids.iter().find(|id| !running_ids.contains(id)).unwrap();
    origin.wait_for_pending_reason(pending_job, "the limit for project a is 1 ncpus");
    origin.wait_for_pending_reason(pending_job, "the limit for all remote jobs is 2 ncpus");

    assert_eq!(origin.wait_until_running(&submit_to_project("b")).exec_site.unwrap(), "site1");
    let over_limit_job = submit_to_project("c");
    origin.wait_for_pending_reason(&over_limit_job, "limit");
    assert_eq!(barrier.wait_for_arrivals(4).len(), 4);
    barrier.release_jobs();
    assert_eq!(origin.wait_for_completion(&over_limit_job).exit_status, Some(0));
}

#[test]
fn jobs_start_by_priority_rule_then_by_fairshare() {
    let policy = "scheduling.first = [{ resources.software = 'key*' }]
                  fairshare.branches.physics = { shares = 1, projects = ['physics'] }
                  fairshare.branches.art = { shares = 3, projects = ['art'] }";
    let grid = Grid::builder().with_cpus(1).with_policy(policy).start_grid();
    let (site, barrier, order_barrier) =
        (grid.get_site(1), grid.create_barrier("first"), grid.create_barrier("order"));
    order_barrier.release_jobs();
    site.wait_until_running(&site.submit_job(&["-P", "physics"], &barrier.to_string()));
    let submit_job = |options: &[&str]| site.submit_job(options, &order_barrier.to_string());
    let physics_job = submit_job(&["-P", "physics", "-l", "walltime=60"]);
    let art_job = submit_job(&["-P", "art", "-l", "walltime=10:00:00"]);
    let priority_job = submit_job(&["-P", "physics", "-l", "walltime=20:00:00,software=keynote"]);
    barrier.release_jobs();
    assert_eq!(order_barrier.wait_for_arrivals(3), [priority_job, art_job, physics_job.clone()]);

    site.wait_for_completion(&physics_job);
    let shares: Vec<FairshareEntry> =
        site.build_hansa_command(&["shares", "--json"]).parse_json_output();
    let [art_share, physics_share] =
        ["art", "physics"].map(|name| shares.iter().find(|share| share.name == name).unwrap());
    assert!(
        (art_share.share, physics_share.share) == (0.75, 0.25) && physics_share.usage > 0.0,
        "{shares:#?}"
    );
}

#[test]
fn usage_at_peer_is_included_in_local_fairshare() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    executor
        .wait_for_completion(&executor.submit_job(&["-q", "local", "-l", "ncpus=4"], "sleep 0.3"));
    origin.wait_for_item(&["shares"], |share: &FairshareEntry| {
        share.name.ends_with("@site2") && share.usage > 0.0
    });
}

#[test]
fn job_infeasible_under_policy_is_rejected() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let owner = site.wait_for_completion(&site.submit_job(&[], "true")).owner.replace("@site1", "");
    site.merge_policy(&format!(
        "queues.grid.grid_limit.ncpus = 3
         limits = [{{ user = '{owner}', queue = 'local', max.ncpus = 2 }}]
         queues.sorter = {{ kind = 'routing', route_to = ['local'] }}
         [[scheduling.dedicated]]
         from = 2020-01-01T00:00:00Z
         length = '1s'
         every = '1d'"
    ));
    for (options, cause) in [
        ("-q grid -l ncpus=4,walltime=60", "the grid-wide limit of queue grid is 3 ncpus"),
        ("-q local -l ncpus=3,walltime=60", "in queue local, which is 2 ncpus"),
        ("-q sorter -l ncpus=3,walltime=60", "(it would go to queue local)"),
        ("-q local -l walltime=48:00:00", "longest interval that scheduling.dedicated leaves"),
    ] {
        let error_message =
            site.build_qsub_command(&Vec::from_iter(options.split(' ')), "true").expect_failure();
        assert!(
            error_message.contains("can never run") && error_message.contains(cause),
            "{error_message}"
        );
    }
}

#[test]
fn job_pending_on_peer_is_flagged_when_lend_percent_is_zero() {
    let grid = Grid::builder().with_sites(2).with_cpus(1).start_grid();
    let (origin, executor) = (grid.get_site(1), grid.get_site(2));
    executor.wait_until_running(
        &executor.submit_job(&["-q", "local"], &grid.create_barrier("full").to_string()),
    );
    let id = origin.submit_job(&["-l", "select=1:host=site2-n1"], "true");
    origin.wait_for_pending_reason(
        &id,
        "it waits for another site; site1: no node has host=site2-n1",
    );
    executor.merge_policy("scheduling.guests.lend_percent = 0");
    origin.wait_for_pending_reason(&id, "Can Never Run");
}

#[test]
fn reservation_restricts_nodes_to_its_queue_and_is_removed_at_end() {
    let grid = Grid::builder().with_cpus(2).with_policy("execution.kill_grace = 1").start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("inside"));
    let build_reserve_command =
        |seconds| site.build_command("pbs_rsub", &["-D", seconds, "-l", "select=1:ncpus=2"]);
    let parse_queue_name = |output: String| output.split('.').next().unwrap().to_owned();
    let queue = parse_queue_name(build_reserve_command("3600").expect_success());
    let error_message = build_reserve_command("60").expect_failure();
    assert!(
        error_message.contains("the nodes are unavailable at the requested start time"),
        "{error_message}"
    );
    let unreserved_job = site.submit_job(&[], "true");
    site.wait_for_pending_reason(&unreserved_job, "advance reservation");
    assert_eq!(run_job_and_get_nodes(site, &["-q", &queue, "-l", "walltime=60"]), ["site1-n1"]);
    assert_eq!(site.get_job(&unreserved_job).state, JobState::Queued);
    let schedule_maintenance = |from| {
        site.build_hansa_command(&["node", "maintenance", "site1-n1", "--from", from])
            .expect_success()
    };
    assert!(
        schedule_maintenance("+10m").contains(&format!("Reservations that lose it: {queue}.site1"))
    );
    assert!(!schedule_maintenance("+48h").contains("Reservations"));
    site.build_command("pbs_rdel", &[&queue]).expect_success();
    site.wait_for_completion(&unreserved_job);

    let queue = parse_queue_name(build_reserve_command("8").expect_success());
    let reserved_jobs =
        [0; 3].map(|_| site.submit_job(&["-q", &queue, "-l", "walltime=8"], &barrier.to_string()));
    for id in &reserved_jobs {
        assert_ne!(site.wait_for_completion(id).exit_status, Some(0));
    }
    wait_until("the reservation is removed", || {
        site.build_command("pbs_rstat", &[]).expect_success().is_empty()
    });
    assert_eq!(run_job_and_get_nodes(site, &["-l", "ncpus=2"]), ["site1-n1"]);
}

#[test]
fn reservation_reports_unavailable_node_and_excess_job_walltime() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.build_command("pbs_rsub", &["-D", "1:00:00"]).expect_success();
    let is_degraded = || {
        let full_output = site.build_command("pbs_rstat", &["-f"]).expect_success();
        let indicators = [
            full_output.contains("RESV_DEGRADED"),
            full_output.contains("unavailable_nodes = site1-n1"),
            site.build_command("pbs_rstat", &[]).expect_success().contains(" DG "),
            site.build_hansa_command(&["doctor"])
                .expect_success()
                .contains("cannot use node site1-n1"),
        ];
        assert!(indicators.iter().all(|indicator| *indicator == indicators[0]), "{indicators:?}");
        indicators[0]
    };
    for (action, should_degrade) in [
        (&["drain", "--reason", "fan"][..], true),
        (&["resume"], false),
        (&["maintenance", "--from", "+10m"], true),
        (&["maintenance", "--from", "+48h"], false),
    ] {
        site.build_hansa_command(&[&["node"], action, &["site1-n1"]].concat()).expect_success();
        assert_eq!(is_degraded(), should_degrade, "{action:?}");
    }

    for (resources, should_warn) in
        [("walltime=2:00:00", true), ("walltime=60", false), ("ncpus=1", false)]
    {
        let stderr =
            site.build_qsub_command(&["-q", "R1", "-l", resources], "true").capture_output().stderr;
        assert_eq!(stderr.contains("the job ends with it"), should_warn, "{resources}: {stderr}");
    }
}

#[test]
fn dedicated_time_runs_only_jobs_of_its_queues() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.merge_policy(
        "queues.big = {}
         scheduling.dedicated = [{ from = 2020-01-01T00:00:00Z, length = '3000w', queues = ['big'] }]",
    );
    let other_queue_job = site.submit_job(&["-l", "walltime=60"], "true");
    assert!(
        site.wait_for_pending_reason(&other_queue_job, "dedicated time").estimated_start.is_some()
    );
    assert_eq!(run_job_and_get_nodes(site, &["-q", "big", "-l", "walltime=60"]), ["site1-n1"]);
    site.merge_policy("scheduling.dedicated = []");
    site.wait_for_completion(&other_queue_job);
}

#[test]
fn infeasible_job_is_rejected_at_submit_or_flagged_later() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let error_message =
        site.build_qsub_command(&["-l", "select=1:ncpus=5"], "true").expect_failure();
    assert!(error_message.contains("the maximum on a suitable node is 4"), "{error_message}");

    site.build_hansa_command(&["node", "maintenance", "site1-n1", "--from", "+90s"])
        .expect_success();
    let id = site.submit_job(&["-l", "walltime=1:00:00"], "true");
    let get_comment =
        |job: &hansa_tests::json::Job| job.comment.clone().unwrap_or_default().to_lowercase();
    site.wait_for_job(&id, |job| {
        get_comment(job).contains("never run") && get_comment(job).contains("maintenance")
    });
    site.build_hansa_command(&["node", "maintenance", "site1-n1", "--clear"]).expect_success();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(0));
}

#[test]
fn simulator_replays_site_history_under_other_policy() {
    let grid = Grid::builder().with_nodes(2).with_cpus(1).start_grid();
    let site = grid.get_site(1);
    let ids = ["select=2:ncpus=1", "walltime=60", "walltime=60"]
        .map(|resources| site.submit_job(&["-l", resources], "true"));
    for id in &ids {
        site.wait_for_completion(id);
    }
    let server_directory = site.get_server(1).get_state_directory().display().to_string();
    let simulate = |policy: &str| -> serde_json::Value {
        site.build_hansa_command(&[
            "sim",
            "--json",
            "--history",
            &server_directory,
            "--policy",
            policy,
        ])
        .parse_json_output()
    };
    assert_eq!(simulate("easy")["jobs"], 3);
    let strict_result =
        simulate(&site.write_file("new.toml", "default_queue = 'one'\nqueues.one.max.ncpus = 1"));
    assert_eq!((&strict_result["jobs"], &strict_result["dropped_jobs"]), (&2.into(), &1.into()));
}
