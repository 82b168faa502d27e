//! Debian's MPI libraries start ranks on a job's secondary node, inside its cgroup, without ssh or
//! extra options.

use std::collections::BTreeMap;

use hansa_tests::{Grid, wait_until};

fn assert_runs_across_two_nodes(implementation: &str) {
    let grid = Grid::builder().with_nodes(2).with_login_shell().start_grid();
    let site = grid.get_site(1);
    site.write_file("ranks.c", include_str!("mpi/ranks.c"));
    site.build_command(&format!("mpicc.{implementation}"), &["-o", "ranks", "ranks.c"])
        .expect_success();
    // The grid's only user is root, and Open MPI requires two variables to run as root.
    let allow_root_variables = "OMPI_ALLOW_RUN_AS_ROOT=1,OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1";
    let select = "select=2:ncpus=2:mpiprocs=2:mem=1gb,place=scatter";
    let script = format!("cd \"$PBS_O_WORKDIR\" && mpirun.{implementation} ./ranks go");
    let id = site
        .submit_job(&["-l", select, "-v", allow_root_variables, "-j", "oe", "-o", "said"], &script);
    site.wait_until_running(&id);
    wait_until("four ranks run", || {
        assert_eq!(site.get_job(&id).exit_status, None, "{}", site.read_file("said"));
        site.read_file("said").matches("rank in").count() == 4
    });

    for daemon in [site.get_server(1), site.get_agent(1), site.get_agent(2)] {
        daemon.kill_process();
    }
    grid.start_processes();
    site.write_file("go", "");
    let job = site.wait_for_completion(&id);
    let output = site.read_file("said");
    assert_eq!(
        (job.exit_status, job.run_count, output.contains("sum 6\n")),
        (Some(0), 1, true),
        "{output}"
    );
    let mut rank_counts_by_cgroup = BTreeMap::<_, u32>::new();
    for line in output.lines().filter(|line| line.starts_with("rank in")) {
        *rank_counts_by_cgroup.entry(line).or_default() += 1;
    }
    assert_eq!(Vec::from_iter(rank_counts_by_cgroup.into_values()), [2, 2], "{output}");
}

#[test]
#[ignore = "needs tests/system/run"]
fn open_mpi_runs_across_two_nodes() {
    assert_runs_across_two_nodes("openmpi");
}

#[test]
#[ignore = "needs tests/system/run"]
fn mpich_runs_across_two_nodes() {
    assert_runs_across_two_nodes("mpich");
}
