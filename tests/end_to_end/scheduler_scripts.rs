//! Scheduler scripts on a running site and in the simulator.

use std::time::{SystemTime, UNIX_EPOCH};

use hansa_tests::{Grid, Site, build_hansa_command, wait_until};
use serde_json::Value;

const EXAMPLE_SCRIPTS_DIRECTORY: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../../deploy/examples/scripts");
const LONGEST_FIRST_SCRIPT: &str = "function priority(job) return job.walltime end";
const SHORTEST_FIRST_SCRIPT: &str = "function priority(job) return -job.walltime end";
const WALLTIMES: [&str; 3] = ["walltime=200", "walltime=300", "walltime=100"];

fn start_single_cpu_grid() -> Grid {
    Grid::builder().with_cpus(1).with_policy("scheduling.order = 'arrival'").start_grid()
}

fn install_script(site: &Site, key: &str, text: &str) {
    let path = site.write_file(&format!("{key}.luau"), text);
    site.merge_policy(&format!("scripts.{key} = {path:?}"));
}

/// Queues one job per entry of `resources` while the only CPU is busy, and returns their indexes in
/// execution order. `label` names the barrier and the log file.
fn measure_start_order(grid: &Grid, label: &str, resources: &[&str]) -> String {
    let (site, barrier) = (grid.get_site(1), grid.create_barrier(label));
    site.submit_job(&[], &barrier.to_string());
    barrier.wait_for_arrivals(1);
    let log = site.write_file(label, "");
    let submit_job = |(index, resource_list)| {
        site.submit_job(&["-l", resource_list], &format!("printf {index} >> {log}"))
    };
    let ids: Vec<_> = resources.iter().copied().enumerate().map(submit_job).collect();
    barrier.release_jobs();
    for id in &ids {
        site.wait_for_completion(id);
    }
    site.read_file(label)
}

/// Returns the server's attributes, whose comment contains the alerts.
fn get_server_alerts(site: &Site) -> String {
    site.build_command("qstat", &["-B", "-f", "-F", "json"]).expect_success()
}

#[test]
fn scripts_reload_without_restart_and_persist_across_restart() {
    let grid = start_single_cpu_grid();
    install_script(grid.get_site(1), "scheduler", LONGEST_FIRST_SCRIPT);
    assert_eq!(measure_start_order(&grid, "longest", &WALLTIMES), "102");
    let key_applications_script =
        std::fs::read_to_string(format!("{EXAMPLE_SCRIPTS_DIRECTORY}/key-applications.luau"));
    install_script(grid.get_site(1), "scheduler", &key_applications_script.unwrap());
    grid.stop_processes();
    grid.start_processes();
    let software = ["software=other", "software=reservoir", "software=forecast"];
    assert_eq!(measure_start_order(&grid, "key", &software), "210");
}

#[test]
fn failing_script_raises_alert_and_falls_back_to_built_in_order() {
    let grid = start_single_cpu_grid();
    let site = grid.get_site(1);
    install_script(site, "scheduler", "function priority(job) while true do end end");
    assert_eq!(measure_start_order(&grid, "broken", &WALLTIMES), "012");
    assert!(get_server_alerts(site).contains("scheduler.luau"), "{}", get_server_alerts(site));
    install_script(site, "scheduler", SHORTEST_FIRST_SCRIPT);
    assert_eq!(measure_start_order(&grid, "mended", &WALLTIMES), "201");
    wait_until("the alert is cleared", || !get_server_alerts(site).contains("scheduler.luau"));
}

#[test]
fn scheduler_window_containing_current_time_is_active() {
    let grid = start_single_cpu_grid();
    let site = grid.get_site(1);
    let hour = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() / 3600;
    let format_window = |from: u64, name, text| {
        let (from, until, path) = (from % 24, (from + 3) % 24, site.write_file(name, text));
        format!(
            "[[scripts.shifts]]\nfrom = '{from}:00'\nuntil = '{until}:00'\nscheduler = {path:?}\n"
        )
    };
    let later_window = format_window(hour + 6, "later.luau", SHORTEST_FIRST_SCRIPT);
    site.merge_policy(&(later_window + &format_window(hour, "now.luau", LONGEST_FIRST_SCRIPT)));
    assert_eq!(measure_start_order(&grid, "shift", &WALLTIMES), "102");
}

#[test]
fn trial_scheduler_applies_only_on_request_and_cannot_overcommit() {
    let grid = Grid::builder().with_nodes(3).with_cpus(1).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("held"));
    install_script(
        site,
        "scheduler",
        "function node_score(_, node) return node.name == 'site1-n2' and 1 or 0 end",
    );
    install_script(
        site,
        "trials.new",
        "function node_score(_, node) return node.name == 'site1-n3' and 1 or nil end",
    );
    let trial_options = ["-l", "scheduler=new"];
    assert_eq!(
        site.wait_for_completion(&site.submit_job(&trial_options, "true")).nodes,
        ["site1-n3"]
    );
    assert_eq!(site.wait_for_completion(&site.submit_job(&[], "true")).nodes, ["site1-n2"]);
    assert!(
        site.build_qsub_command(&["-l", "scheduler=old"], "true")
            .expect_failure()
            .contains("no test scheduler old")
    );

    let ids = [(); 3].map(|()| site.submit_job(&trial_options, &barrier.to_string()));
    let mut nodes = ids.map(|id| site.wait_until_running(&id).nodes.concat());
    nodes.sort();
    assert_eq!(nodes, ["site1-n1", "site1-n2", "site1-n3"]);
    barrier.release_jobs();
}

#[test]
fn simulator_applies_scheduler_script() {
    let dir = tempfile::tempdir().unwrap();
    let write_file = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
    // One CPU: a job of user 1 runs for 1000 s while a short job of user 1 and a long job of user 2
    // are pending.
    let format_job = |number, submit_time, seconds, user| {
        format!(
            "{number} {submit_time} -1 {seconds} 1 -1 -1 1 {seconds} -1 1 {user} 1 -1 -1 -1 -1 -1\n"
        )
    };
    let jobs =
        [format_job(1, 0, 1000, 1), format_job(2, 10, 100, 1), format_job(3, 20, 500, 2)].concat();
    write_file("log.swf", &format!("; MaxProcs: 1\n{jobs}"));
    write_file("shortest.luau", SHORTEST_FIRST_SCRIPT);
    let simulate_max_wait = |script: &str| {
        write_file("site.toml", &format!("scripts.scheduler = {script:?}"));
        let sim = build_hansa_command(&["sim", "--policy", "site.toml", "--json", "log.swf"]);
        sim.current_dir(dir.path()).parse_json_output::<Value>()["max_wait_s"].as_f64()
    };
    assert_eq!(simulate_max_wait("shortest.luau"), Some(1080.0));
    assert_eq!(
        simulate_max_wait(&format!("{EXAMPLE_SCRIPTS_DIRECTORY}/past-usage.luau")),
        Some(1490.0)
    );
}
