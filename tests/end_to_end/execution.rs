//! Job execution on nodes: environment, limits, signals and crash recovery.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hansa_tests::{Grid, Site, get_parent_pid, is_alive, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

fn split_arguments(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn parse_environment(listing: &str) -> BTreeMap<&str, &str> {
    listing.lines().filter_map(|line| line.split_once('=')).collect()
}

fn read_pids(site: &Site, file: &str) -> Vec<u32> {
    site.read_file(file)
        .lines()
        .map(|line| line.parse().expect("each line must be a process id"))
        .collect()
}

/// Starts three processes: a child, an orphan, and one with a new session and an empty environment.
const SPAWN_BACKGROUND_PROCESSES_SCRIPT: &str = r#"cd "$PBS_O_WORKDIR"
sleep 600 & echo $! > litter
(sleep 600 & echo $! >> litter)
(setsid env -i sleep 600 & echo $! >> litter)"#;

#[test]
fn job_gets_pbs_environment_variables_and_files() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let script = r#"env; echo "dir=$PWD"; echo "umask=$(umask)"; touch "$TMPDIR/litter"
        echo nodes=$(cat "$PBS_NODEFILE"); echo oops >&2"#;
    let options =
        split_arguments("-N probe -J 4-5 -v GIVEN=yes -l select=1:ncpus=2:mpiprocs=2+1:ncpus=1");
    let id = site.build_qsub_command(&options, script).env("WITHHELD", "yes").expect_success();
    assert_eq!(site.wait_for_completion(id.trim()).exit_status, Some(0));

    let output = site.read_file("probe.o1.5");
    let environment = parse_environment(&output);
    for (name, value) in [
        ("PBS_JOBID", "1[5].site1"),
        ("PBS_ARRAY_ID", "1[].site1"),
        ("PBS_ARRAY_INDEX", "5"),
        ("PBS_JOBNAME", "probe"),
        ("PBS_ENVIRONMENT", "PBS_BATCH"),
        ("NCPUS", "2"),
        ("OMP_NUM_THREADS", "2"),
        ("PBS_NP", "3"),
        ("CUDA_VISIBLE_DEVICES", ""),
        ("GIVEN", "yes"),
        ("umask", "0077"),
        ("nodes", "site1-n1 site1-n1 site1-n1"),
    ] {
        assert_eq!(environment.get(name), Some(&value), "{name}");
    }
    assert!(!environment.contains_key("WITHHELD"));
    assert!(environment["dir"] == environment["HOME"] || !Path::new(environment["HOME"]).exists());
    assert_ne!(parse_environment(&site.read_file("probe.o1.4"))["TMPDIR"], environment["TMPDIR"]);
    assert!(!Path::new(environment["TMPDIR"]).exists());
    assert_eq!(site.read_file("probe.e1.4"), "oops\n");
    let mode =
        fs::metadata(site.get_work_directory().join("probe.o1.4")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn tmpdir_and_script_are_reset_between_jobs() {
    let grid = Grid::builder().with_cpus(1).start_grid();
    let site = grid.get_site(1);
    let script = r#"cd "$TMPDIR"; stat -c %a . "$0"; ls -A
        case $PBS_ARRAY_INDEX in 2) touch litter;; 3) chmod 0 "$0";; 4) chmod 777 .;; esac"#;
    site.wait_for_completion(&site.submit_job(&split_arguments("-N t -J 1-5"), script));
    assert_eq!(
        [1, 2, 3, 4, 5].map(|task| site.read_file(&format!("t.o1.{task}"))),
        ["700\n700\n"; 5]
    );
    wait_until("all temporary directories are removed", || {
        fs::read_dir(site.get_agent(1).get_state_directory().join("tmp")).unwrap().count() == 0
    });
}

#[test]
fn script_runs_under_login_shell_with_own_interpreter() {
    let grid = Grid::builder().with_login_shell().start_grid();
    let site = grid.get_site(1);
    let shell =
        site.write_file("shell", "#!/bin/sh\necho \"shell $1\"\nshift\nexec /bin/sh \"$@\"\n");
    let script = site
        .write_file("job", "\u{feff}#!/bin/sh -e\r\necho \"$-\"; command -v qsub\r\nexit 7\r\n");
    let id = site.build_command("qsub", &["-S", &shell, &script]).expect_success();
    let output = site.read_job_stdout(id.trim());
    assert_eq!(
        output,
        format!("shell -l\ne\n{}", site.build_shell_command("command -v qsub").expect_success())
    );
    assert_eq!(site.get_job(id.trim()).exit_status, Some(7));

    site.merge_policy("execution.login_shell = false");
    wait_until("the agent has applied execution.login_shell = false", || {
        site.read_job_stdout(&site.submit_job(&["-S", &shell], "echo plain")) == "plain\n"
    });
}

#[test]
fn launch_failure_reports_cause_and_does_not_block_other_jobs() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    site.build_shell_command("mkfifo unread").expect_success();
    for (options, script, cause) in [
        ("-N a", "#!/no/such/python\n", "interpreter /no/such/python: No such file"),
        ("-o /no/such/out", "true", "/no/such/out for output: No such file"),
        ("-o unread", "true", "unread for output: No such device"),
    ] {
        let job = site.wait_for_job(&site.submit_job(&split_arguments(options), script), |job| {
            job.error.is_some()
        });
        assert!(job.error.as_ref().unwrap().contains(cause), "{job:#?}");
    }
    let blocking_qsub =
        site.build_qsub_command(&split_arguments("-W block=true -o /no/such/out"), "true").spawn();
    wait_until("the blocking qsub prints the launch error", || {
        blocking_qsub.read_stderr().contains("/no/such/out for output")
    });
    assert_eq!(site.read_job_stdout(&site.submit_job(&[], "echo fine")), "fine\n");
}

#[test]
fn exceeded_limit_sends_sigterm_then_sigkill() {
    let grid = Grid::builder().with_policy("execution.kill_grace = 1").start_grid();
    let site = grid.get_site(1);
    let ignore_sigterm_script = "trap 'echo term' TERM; while :; do sleep 0.1; done";
    let walltime_job = site.submit_job(&split_arguments("-l walltime=2"), ignore_sigterm_script);
    let cput_job = site.submit_job(&split_arguments("-l cput=1"), "while :; do :; done");
    let soft_limit_script = "trap 'echo warned; exit' USR1; while :; do sleep 0.1; done";
    let soft_limit_job = site.submit_job(&split_arguments("-l soft_walltime=2"), soft_limit_script);
    let rlimit_job = site.submit_job(
        &split_arguments("-l pcput=50,pvmem=1gb,file=1mb"),
        "ulimit -t; ulimit -v; ulimit -f",
    );

    let job = site.wait_for_completion(&walltime_job);
    assert_eq!((job.exit_status, site.read_file(&job.stdout).as_str()), (Some(-29), "term\n"));
    let stderr = site.read_file(&job.stderr);
    assert!(
        stderr.contains("=>> PBS: job killed: walltime ") && stderr.ends_with("exceeded limit 2\n")
    );
    let job = site.wait_for_completion(&cput_job);
    assert_eq!(job.exit_status, Some(-28));
    assert!(job.usage.unwrap().cpu_time_s >= 1.0);
    assert_eq!(site.read_job_stdout(&soft_limit_job), "warned\n");
    assert_eq!(site.read_job_stdout(&rlimit_job), "50\n1048576\n2048\n");
}

#[test]
fn job_exit_kills_only_its_own_processes() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("littered"));
    let id = site.submit_job(&[], &format!("{SPAWN_BACKGROUND_PROCESSES_SCRIPT}\n{barrier}"));
    barrier.wait_for_arrivals(1);
    site.wait_for_completion(&site.submit_job(&[], "sleep 600 &"));
    assert!(read_pids(site, "litter").into_iter().all(is_alive));
    barrier.release_jobs();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(0));
    assert!(!read_pids(site, "litter").into_iter().any(is_alive));
}

#[test]
fn signal_is_delivered_once_and_exit_status_survives_agent_restart() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("signalled"));
    let id = site.submit_job(&[], &format!("trap 'echo got' USR2; {barrier}; exit 5"));
    barrier.wait_for_arrivals(1);
    let stdout_path = site.wait_until_running(&id).stdout;
    site.build_command("qsig", &["-s", "USR2", &id]).expect_success();
    wait_until("the signal arrives", || site.read_file(&stdout_path) == "got\n");
    site.get_agent(1).kill_process();
    site.get_agent(1).start_process();
    site.wait_for_completion(&site.submit_job(&[], "true"));

    let supervisor_pid = get_parent_pid(barrier.read_shell_pids()[0]);
    site.get_agent(1).kill_process();
    barrier.release_jobs();
    wait_until("the idle supervisor exits", || !is_alive(supervisor_pid));
    site.get_agent(1).start_process();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(5));
    assert_eq!(site.read_file(&stdout_path), "got\n");
}

#[test]
fn killed_supervisor_terminates_its_jobs_and_is_restarted() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("doomed"));
    let script = format!("setsid sleep 600 & echo $! > \"$PBS_O_WORKDIR/litter\"; {barrier}");
    let id = site.submit_job(&split_arguments("-r n"), &script);
    barrier.wait_for_arrivals(1);
    kill(
        Pid::from_raw(get_parent_pid(barrier.read_shell_pids()[0]).cast_signed()),
        Signal::SIGKILL,
    )
    .unwrap();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(-4));
    assert!(!barrier.read_shell_pids().into_iter().chain(read_pids(site, "litter")).any(is_alive));
    assert_eq!(site.read_job_stdout(&site.submit_job(&[], "echo again")), "again\n");
}

#[test]
fn gpus_are_allocated_by_device_and_nonempty_scratch_is_retained() {
    let grid = Grid::builder().with_nodes(0).start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("holding"));
    site.add_node("gpu", &split_arguments("--cpus 4 --mem 16gb --gpus 3"));
    let script = format!("echo $CUDA_VISIBLE_DEVICES; {barrier}");
    let ids = ["2", "1"]
        .map(|count| site.submit_job(&["-l", &format!("select=1:ngpus={count}")], &script));
    barrier.wait_for_arrivals(2);
    barrier.release_jobs();
    let devices = ids.map(|id| site.read_job_stdout(&id)).concat().replace(',', "\n");
    let devices: std::collections::BTreeSet<_> = devices.lines().collect();
    assert_eq!(devices.len(), 3, "{devices:?}");

    let scratch_options = split_arguments("-l select=1:scratch_local=1mb");
    let empty_scratch_path =
        site.read_job_stdout(&site.submit_job(&scratch_options, "cd $SCRATCHDIR && pwd"));
    assert!(empty_scratch_path.starts_with('/') && !Path::new(empty_scratch_path.trim()).exists());
    let id = site.submit_job(&scratch_options, "cd $SCRATCHDIR && pwd && touch result");
    let scratch_directory = site.read_job_stdout(&id).trim().to_owned();
    assert!(Path::new(&scratch_directory).join("result").exists());
    assert!(site.get_job(&id).comment.unwrap().contains(&scratch_directory));
    site.merge_policy("execution.keep_leftovers = 1");
    wait_until("the retained files expire", || !Path::new(&scratch_directory).exists());
}

#[test]
fn processes_on_secondary_nodes_terminate_with_job() {
    let grid = Grid::builder().with_nodes(2).start_grid();
    let site = grid.get_site(1);
    let script = r#"other=$(tail -n 1 "$PBS_NODEFILE")
        pbs_tmrsh "$other" sh -c 'echo "$PBS_JOBID $PBS_NODENUM"; exit 4'; echo "code $?"
        "$HYDRA_LAUNCHER_EXEC" "$other" 'echo $$ > "$PBS_O_WORKDIR/litter"; exec sleep 600'
        until [ -s "$PBS_O_WORKDIR/litter" ]; do sleep 0.1; done
        kill -0 $(cat "$PBS_O_WORKDIR/litter") && echo alive"#;
    let id = site.submit_job(&split_arguments("-l select=2:ncpus=1 -l place=scatter"), script);
    assert_eq!(
        site.read_job_stdout(&id),
        format!("{id} 1\ncode 4\nalive\n"),
        "{}",
        site.read_job_stderr(&id)
    );
    wait_until("the process on the secondary node has exited", || {
        !read_pids(site, "litter").into_iter().any(is_alive)
    });
}

#[test]
fn interactive_job_ends_when_client_disconnects() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("attached"));
    let command =
        site.build_hansa_command(&["run", "--", "sh", "-c", &barrier.to_string()]).spawn();
    let id = barrier.wait_for_arrivals(1).remove(0);
    kill(Pid::from_raw(command.get_pid().cast_signed()), Signal::SIGKILL).unwrap();
    assert_eq!(site.wait_for_completion(&id).exit_status, Some(257));
    assert!(!is_alive(barrier.read_shell_pids()[0]));
}
