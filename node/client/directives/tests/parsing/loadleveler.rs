//! Tests of LoadLeveler directives.

use hansa_model::{DependencyKind, DurationMs, JoinOutput, Program};

use crate::{assert_rejected, format_chunk_layout, get_job_variable, parse_job, parse_script};

/// Builds a single-step script from `statements`, which are separated by `|`.
fn build_step_script(statements: &str) -> String {
    statements.split('|').chain(["queue"]).map(|statement| format!("# @ {statement}\n")).collect()
}

#[test]
fn tasks_are_converted_to_chunks() {
    for (statements, expected_chunks) in [
        ("resources = ConsumableCpus(4) ConsumableMemory(512)", "1:ncpus=4:mem=512mb free"),
        (
            "NODE=2|tasks_per_node=3|resources=ConsumableCpus(2) \\\n# ConsumableMemory(1.5 gb)",
            "2:ncpus=6:mem=4608mb:mpiprocs=3:ompthreads=2 scatter",
        ),
        (
            "node = 2,4|total_tasks = 3",
            "1:ncpus=2:mpiprocs=2:ompthreads=1+1:ncpus=1:mpiprocs=1 scatter",
        ),
        (
            "total_tasks = 5|blocking = 4",
            "1:ncpus=4:mpiprocs=4:ompthreads=1+1:ncpus=1:mpiprocs=1 free",
        ),
        (
            "task_geometry = {(0) (1)}|node_usage = not_shared",
            "1:ncpus=1:mpiprocs=1+1:ncpus=1:mpiprocs=1 scatter:excl",
        ),
        (
            r#"requirements = (Feature == "big") && (Memory >= 1024)"#,
            "1:ncpus=1:mem=1gb:big=True free",
        ),
        ("network.MPI = sn_all,shared,US|checkpoint = no # never", "1:ncpus=1 free"),
    ] {
        assert_eq!(format_chunk_layout(&build_step_script(statements)), expected_chunks);
    }
}

#[test]
fn each_step_creates_job_and_inherits_previous_keywords() {
    let script = [
        build_step_script(
            "job_name = model|class = small|wall_clock_limit = 10:00,9:00|step_name = prepare",
        ),
        build_step_script(
            "step_name = run|dependency = (prepare == 0)|job_type = parallel|node = 2",
        ),
        build_step_script("dependency = (run != 0) && (prepare >= 0)|job_type = serial|class = io"),
    ];
    let jobs = parse_script(&[], script.concat()).unwrap().jobs;
    let actual = jobs.iter().map(|job| {
        let (queue, name) =
            (job.spec.queue.as_ref().unwrap(), get_job_variable(job, "LOADL_STEP_NAME").unwrap());
        format!("{name} {queue} {} {}", job.spec.request.count_cpus(), job.spec.request.walltime)
    });
    assert_eq!(
        Vec::from_iter(actual),
        ["prepare small 1 00:10:00", "run small 2 00:10:00", "2 io 1 00:10:00"]
    );
    assert_eq!(jobs[0].spec.limits.soft_walltime, Some(DurationMs::from_secs(540)));
    assert_eq!(jobs[1].step_dependencies, [(DependencyKind::AfterOk, 0)]);
    assert_eq!(
        jobs[2].step_dependencies,
        [(DependencyKind::AfterNotOk, 1), (DependencyKind::AfterAny, 0)]
    );
}

#[test]
fn output_and_executable_paths_resolve_against_initialdir() {
    let job = parse_job(
        &[],
        &build_step_script(
            "job_name = m|initialdir = $(home)/w|executable = a.out|arguments = 'x y' $(stepid)|\
         output = $(job_name).$(jobid).$(stepid)|error = $(job_name).$(Cluster).$(Process)|\
         environment = COPY_ALL; !PATH; A=1",
        ),
    );
    assert_eq!(job.spec.files.stdout.as_deref(), Some("/home/ann/w/m.^job_number^.0"));
    assert_eq!(job.spec.files.join, JoinOutput::IntoStdout);
    assert_eq!(
        job.payload.program,
        Program::Command(["/home/ann/w/a.out", "x y", "0"].map(Into::into).into())
    );
    assert_eq!(
        ["MODE", "PATH", "A"].map(|name| get_job_variable(&job, name)),
        [Some("fast"), None, Some("1")]
    );
}

#[test]
fn error_path_equal_to_output_joins_streams() {
    let job = parse_job(&[], &build_step_script("output = $(stepid).out|error = $(output)"));
    assert_eq!(job.spec.files.join, JoinOutput::IntoStdout);
}

#[test]
fn unsupported_or_invalid_keyword_is_rejected_by_name() {
    for (statements, expected_message) in [
        ("class = a|wall_clock_limit = soon", "(line 2: illegal wall_clock_limit value"),
        ("checkpoint = interval", "checkpoint is not supported"),
        ("bg_size = 512", "bg_size is not supported"),
        ("dependency = (nothing == 0)", "no earlier step"),
        ("queue|dependency = (0 == 3)", "can test for"),
        ("node = 4|total_tasks = 2", "less than one task"),
    ] {
        assert_rejected(&build_step_script(statements), expected_message);
    }
    assert_rejected("# @ class = a\n./run", "no \"# @ queue\" follows");
}
