//! Output formats, messages and exit codes of the PBS commands, which scripts and workflow tools
//! parse.

use hansa_tests::json::JobState;
use hansa_tests::{Grid, Site, TestCommand, wait_until};
use serde_json::{Value, json};

/// Splits `line` at spaces and builds it as a command at `site`.
fn build_command(site: &Site, line: &str) -> TestCommand {
    let arguments: Vec<_> = line.split(' ').collect();
    site.build_command(arguments[0], &arguments[1..])
}

fn split_fields(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[track_caller]
fn assert_command_fails(command: TestCommand, code: i32, expected_message: &str) {
    let output = command.capture_output();
    assert!(output.code == Some(code) && output.stderr.contains(expected_message), "{output:#?}");
}

#[test]
fn errors_match_pbs_messages_and_exit_codes() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    assert_eq!(build_command(site, "qstat").expect_success(), "");
    site.wait_for_completion(&site.submit_job(&[], "true"));
    site.submit_job(&["-h"], "true");
    site.wait_until_running(&site.submit_job(&["-r", "n"], &barrier.to_string()));
    site.write_file("bad.sh", "#!/bin/sh\n#PBS -j both\n");

    for command in
        ["qstat", "qdel", "qhold", "qrls", "qalter -N x", "qsig", "qmove local", "qrerun"]
    {
        assert_command_fails(
            build_command(site, &format!("{command} 99")),
            153,
            ": Unknown Job Id 99.site1\n",
        );
        assert_command_fails(build_command(site, &format!("{command} 1")), 35, "Job has finished");
    }
    for (line, code, expected_message) in [
        ("qstat 1", 35, "qstat: 1.site1 Job has finished, use -x or -H to obtain historical"),
        ("qdel 1", 35, "qdel: Job has finished 1.site1\n"),
        ("qstat ", 1, "an operand is empty"),
        ("qdel x1", 1, "illegally formed job identifier"),
        ("qsig 2", 168, "qsig: Request invalid for state of job 2.site1\n"),
        ("qmove local 3", 168, "Request invalid for state of job 3.site1"),
        ("qalter -l select=2 3", 167, "Cannot modify attribute while job running"),
        ("qrerun 3", 182, "not rerunnable"),
        ("qstat nowhere", 170, "Unknown queue"),
        ("qsub -q nowhere", 170, "qsub: Unknown queue"),
        ("qsub -l nothing=1", 187, "qsub: Unknown resource Resource_List.nothing\n"),
        ("qsub -l walltime=x", 166, "Illegal attribute or resource value Resource_List.walltime"),
        ("qsub -l select=1:mem=1.5gb", 166, "Illegal attribute or resource value select.mem"),
        ("qsub -l ncpus=500", 188, "can never run"),
        ("qsub -N a/b", 2, "usage: qsub"),
        ("qsub -X", 2, "-X is not supported"),
        ("qsub bad.sh more", 2, "usage: qsub"),
        ("qsub bad.sh", 1, "qsub: directive error: #PBS -j both (line 2"),
        ("qsub absent.sh", 1, "No such file"),
        ("pbsnodes nowhere", 214, "Unknown node"),
        ("pbsdsh -- true", 1, "not executing under PBS"),
    ] {
        assert_command_fails(build_command(site, line), code, expected_message);
    }
    for (command, code) in [("qstat", 255), ("qsub", 162)] {
        let disconnected_command =
            build_command(site, command).env("HANSA_SOCKET", grid.get_directory().join("absent"));
        assert_command_fails(disconnected_command, code, "cannot connect to server");
    }

    let mixed_output = build_command(site, "qstat 99 2 1 3").capture_output();
    assert_eq!(
        (
            mixed_output.code,
            mixed_output.stdout.lines().count(),
            mixed_output.stderr.lines().count()
        ),
        (Some(35), 4, 2)
    );
    let document: Value =
        serde_json::from_str(&build_command(site, "qstat -f -F json 99").capture_output().stdout)
            .unwrap();
    assert_eq!((&document["pbs_server"], document.get("Jobs")), (&json!("site1"), None));
    assert_eq!(build_command(site, "qselect -x").expect_success(), "1.site1\n2.site1\n3.site1\n");
}

#[test]
fn qstat_output_matches_pbs_formats() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    let variable_list = format!("N=005,L='a,b',LONG={}", "x".repeat(200));
    let request = "select=1:ncpus=2:mem=100mb+1:ncpus=1:mem=1gb,walltime=1:30:00";
    let name = "a_name_that_is_too_long";
    let id = site.submit_job(
        &["-N", name, "-A", "books", "-l", request, "-v", &variable_list],
        &barrier.to_string(),
    );
    site.submit_job(&["-h", "-J", "1-2", "-q", "local"], "true");
    let user = site.wait_until_running(&id).account.unwrap();

    let default_output = build_command(site, "qstat").expect_success();
    let lines: Vec<_> = default_output.lines().collect();
    assert_eq!(lines[0], "Job id            Name             User              Time Use S Queue");
    assert_eq!(lines[1], "----------------  ---------------- ----------------  -------- - -----");
    assert_eq!(
        split_fields(lines[2]),
        ["1.site1", "a_name_that_is_*", &user, "00:00:00", "R", "grid"]
    );
    assert_eq!(split_fields(lines[3]), ["2[].site1", "STDIN", &user, "0", "H", "local"]);
    assert!(build_command(site, "qstat -w 1").expect_success().contains(name));
    let list_ids = |line| {
        Vec::from_iter(
            build_command(site, line)
                .expect_success()
                .lines()
                .skip(2)
                .map(|row| split_fields(row)[0].to_owned()),
        )
    };
    assert_eq!(list_ids("qstat -t local"), ["2[].site1", "2[1].site1", "2[2].site1"]);
    assert_eq!(list_ids("qstat 2[2-7] 1@site1"), ["2[2].site1", "1.site1"]);
    assert_eq!(list_ids("qstat -J @site1"), ["2[].site1"]);

    let alternate_output =
        build_command(site, &format!("qstat -f -u {user} -n 1")).expect_success();
    let lines: Vec<_> = alternate_output.lines().collect();
    assert_eq!(lines[..2], ["", "site1: "]);
    assert_eq!(
        lines[3],
        "Job ID          Username Queue    Jobname    SessID NDS TSK Memory Time  S Time "
    );
    assert_eq!(
        split_fields(lines[5])[2..],
        ["grid", "a_name_th*", "--", "2", "3", "1124mb", "01:30", "R", "00:00"]
    );
    assert_eq!(lines[6], "   site1-n1/0*2+site1-n1/1");
    assert_eq!(build_command(site, "qstat -u nobody_at_all").expect_success(), "");
    assert!(build_command(site, "qstat -s").expect_success().contains("\n   held by its owner\n"));

    let full_output = build_command(site, "qstat -f 1").expect_success();
    assert!(
        full_output.starts_with("Job Id: 1.site1\n    Job_Name = ")
            && full_output.ends_with("\n\n"),
        "{full_output}"
    );
    assert!(
        full_output.lines().all(|line| line.replace('\t', "        ").len() < 80),
        "{full_output}"
    );
    let unwrapped = full_output.replace("\n\t", "");
    for expected in [
        "\n    job_state = R\n",
        "\n    exec_site = site1\n",
        "\n    start_kind = in_order\n",
        "\n    exec_vnode = (site1-n1:ncpus=2:mem=102400kb)+(site1-n1:ncpus=1:mem=1048576kb)\n",
        "\n    Resource_List.walltime = 01:30:00\n",
        "\n    resources_used.walltime = 00:0",
        "L=a\\,b,",
    ] {
        assert!(unwrapped.contains(expected), "no {expected:?} in {full_output}");
    }
    assert!(!build_command(site, "qstat -fw 1").expect_success().contains('\t'));
    assert!(
        build_command(site, "qstat -f -F dsv 1").expect_success().contains("|Account_Name=books|")
    );

    let document: Value = build_command(site, "qstat -f 1 -f 2[] -F json -x").parse_json_output();
    let (job, array) = (&document["Jobs"]["1.site1"], &document["Jobs"]["2[].site1"]);
    assert_eq!(
        (&job["Resource_List"]["ncpus"], &job["Variable_List"]["N"]),
        (&json!(3), &json!("005"))
    );
    assert_eq!((&job["Rerunable"], job.get("Exit_status")), (&json!("True"), None));
    assert_eq!(job["stime"].as_str().unwrap().len(), "Sat Jan  2 06:51:29 2027".len());
    assert_eq!(array["array_state_count"], "Queued:2 Running:0 Exiting:0 Expired:0");
    assert_eq!(array["Hold_Types"], "u");

    let get_row = |line, row_index| {
        split_fields(build_command(site, line).expect_success().lines().nth(row_index).unwrap())
            .join(" ")
    };
    assert_eq!(get_row("qstat -Q local", 0), "Queue Max Tot Ena Str Que Run Hld Wat Trn Ext Type");
    assert_eq!(get_row("qstat -Q local", 2), "local 0 1 yes yes 0 0 1 0 0 0 Exec");
    assert_eq!(get_row("qstat -B", 2), "site1 0 2 0 1 1 0 0 0 Active");
    assert!(get_row("qstat -q grid", 5).ends_with("-- 1 0 -- E R"));
    assert!(build_command(site, "qstat -Bf").expect_success().starts_with("Server: site1\n"));
    assert_eq!(
        build_command(site, "qstat -Qf -F json").parse_json_output::<Value>()["Queue"]["grid"]["total_jobs"],
        1
    );

    for (options, expected) in [
        ("-s H", "2[].site1\n"),
        ("-T -q local", "2[1].site1\n2[2].site1\n"),
        ("-l ncpus.gt.2,walltime.le.2:00:00 -A books", "1.site1\n"),
        ("-l mem.gt.2gb -s R", ""),
        ("-h u -tc.lt.209901010000", "2[].site1\n"),
    ] {
        assert_eq!(
            build_command(site, &format!("qselect {options}")).expect_success(),
            expected,
            "{options}"
        );
    }

    let nodes = build_command(site, "pbsnodes -a").expect_success();
    assert!(nodes.starts_with("site1-n1\n     Mom = "), "{nodes}");
    assert!(nodes.contains("\n     resources_assigned.ncpus = 3\n"), "{nodes}");
    let node = &build_command(site, "pbsnodes -aSj -F json").parse_json_output::<Value>()["nodes"]
        ["site1-n1"];
    assert_eq!(
        [&node["State"], &node["ncpus f/t"], &node["jobs"]],
        [&json!("free"), &json!("1/4"), &json!([id])]
    );
    assert_eq!(get_row("pbsnodes -aSj", 3), "site1-n1 free 1 1 0 15gb/16gb 1/4 0/0 0/0 1.site1");
    build_command(site, "pbsnodes -o -C fan site1-n1").expect_success();
    assert_eq!(get_row("pbsnodes -l", 0), "site1-n1 offline fan");
    build_command(site, "pbsnodes -r site1-n1").expect_success();
    assert_eq!(build_command(site, "pbsnodes -l").expect_success(), "");
    assert!(
        build_command(site, "pbsnodes --version").expect_success().starts_with("pbs_version = ")
    );
}

#[test]
fn pbs_commands_hold_alter_move_signal_rerun_and_delete_job() {
    let grid = Grid::builder().start_grid();
    let (site, barrier) = (grid.get_site(1), grid.create_barrier("running"));
    let id = site.submit_job(
        &["-h"],
        &format!("trap 'echo caught > signal' USR1; cd $PBS_O_WORKDIR; {barrier}"),
    );
    build_command(site, "qalter -N renamed -l select=2:ncpus=2,walltime=600 -p 5 -j oe 1")
        .expect_success();
    build_command(site, "qmove local 1").expect_success();
    let job = site.get_job(&id);
    assert_eq!((job.name.as_str(), job.ncpus, job.walltime_s), ("renamed", 4, 600));
    assert_eq!((job.queue.as_deref(), job.state), (Some("local"), JobState::Held));

    build_command(site, "qhold -h o 1").expect_success();
    build_command(site, "qrls 1").expect_success();
    assert_eq!(site.get_qstat_attributes(&id)["Hold_Types"], "o");
    build_command(site, "qalter -h n 1").expect_success();
    barrier.wait_for_arrivals(1);
    build_command(site, "qsig -s SIGUSR1 1").expect_success();
    wait_until("the signal is caught", || site.get_work_directory().join("signal").exists());
    build_command(site, "qrerun 1").expect_success();
    barrier.wait_for_arrivals(2);
    build_command(site, "qhold 1").expect_success();
    site.wait_until_running(&id);

    build_command(site, "qdel 1").expect_success();
    site.wait_for_completion(&id);
    let job = site.get_qstat_attributes(&id);
    assert_eq!(
        [&job["job_state"], &job["Exit_status"], &job["run_count"]],
        [&json!("F"), &json!(271), &json!(2)]
    );
    let trace = build_command(site, "tracejob -v 1").expect_success();
    assert!(
        trace.contains("Job: 1.site1")
            && trace.contains("altered by")
            && trace.contains("Exit_status=271"),
        "{trace}"
    );
}

#[test]
fn pbs_grid_engine_and_loadleveler_scripts_run() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let work_directory = site.get_work_directory().display().to_string();
    let submit_script = |name: &str, text: &str| {
        site.write_file(name, text);
        let output = site.build_command("qsub", &[name]).capture_output();
        let ids: Vec<_> = output.stdout.lines().map(str::to_owned).collect();
        assert!(!ids.is_empty(), "{output:#?}");
        for id in &ids {
            assert_eq!(site.wait_for_completion(id).exit_status, Some(0), "{name}");
        }
        output.stderr
    };

    let crlf_script = "\u{feff}#!/bin/sh\r\n#PBS -l nodes=1:ppn=2 -d . -F 'a b' # two\r\n#PBS -o pbs.$PBS_JOBID\r\n\
                   echo $PBS_NP $2 $PWD\r\n#PBS -N late\r\n";
    assert!(submit_script("pbs.sh", crlf_script).contains("warning: line 5"));
    assert_eq!(site.read_file("pbs.1.site1"), format!("2 b {work_directory}\n"));

    let grid_engine_script = "#!/bin/sh\n#$ -cwd -N fit -pe smp 2 -t 4 -o $JOB_NAME.$JOB_ID.$TASK_ID\n\
                       echo $JOB_ID $SGE_TASK_ID $NSLOTS $PWD; cut -d' ' -f1,2 $PE_HOSTFILE\n";
    submit_script("sge.sh", grid_engine_script);
    assert_eq!(site.read_file("fit.2.4"), format!("2 4 2 {work_directory}\nsite1-n1 2\n"));

    let loadleveler_script = "#!/bin/sh\n# @ step_name = first\n# @ queue\n# @ dependency = (first == 0)\n# @ queue\n\
                 echo $LOADL_STEP_NAME $LOADL_STEP_ID >> steps\n";
    submit_script("ll.sh", loadleveler_script);
    assert_eq!(site.read_file("steps"), "first 3.site1\n1 4.site1\n");

    site.write_file("refused.sh", "# @ queue\n# @ class = nowhere\n# @ queue\ntouch ran\n");
    assert_command_fails(build_command(site, "qsub refused.sh"), 170, "Unknown queue");
    assert_eq!(site.wait_for_completion("5").exit_status, None);

    std::fs::create_dir(site.get_work_directory().join("logs")).unwrap();
    assert_eq!(build_command(site, "qsub -z -o logs -- /bin/echo $HOME;").expect_success(), "");
    site.wait_for_completion("6");
    assert_eq!(site.read_file("logs/6.site1.OU"), "$HOME;\n");

    let barrier = grid.create_barrier("named");
    site.submit_job(&["-N", "prepare_1"], &barrier.to_string());
    assert_eq!(
        site.get_job(&site.submit_job(&[], "#$ -hold_jid prepare*")).depend,
        ["afterany:7.site1"]
    );
}

#[test]
fn pbsdsh_pbs_tmrsh_and_clean_scratch_work_inside_job() {
    let grid = Grid::builder().with_nodes(2).with_cpus(2).start_grid();
    let site = grid.get_site(1);
    let script = "pbsdsh -s -- /bin/sh -c 'echo $PBS_VNODENUM $PBS_NODENUM; exit 3'; echo dsh $?\n\
                  last=$(tail -n 1 $PBS_NODEFILE)\n\
                  echo in | pbs_tmrsh $last /bin/sh -c 'cat; exit 7'; echo rsh $?\n\
                  pbs_tmrsh elsewhere -n true; echo outside $?\n\
                  pbsdsh -o -n 2 -- touch $PBS_O_WORKDIR/left\n\
                  until [ -e $PBS_O_WORKDIR/left ]; do sleep 0.05; done";
    let id = site.submit_job(&["-l", "select=2:ncpus=2:mpiprocs=2"], script);
    assert_eq!(site.read_job_stdout(&id), "0 0\n1 0\n2 1\n3 1\ndsh 0\nin\nrsh 7\noutside 255\n");
    assert!(site.read_job_stderr(&id).contains("pbsdsh: task 3 exit status 3"));

    let scratch = grid.get_directory().join("scratch");
    std::fs::create_dir(&scratch).unwrap();
    site.add_node(
        "disk",
        &["--cpus", "1", "--scratch", &format!("scratch_local={}", scratch.display())],
    );
    site.write_file("kept", "");
    let script = "cd $SCRATCHDIR; mkdir -p a/b; touch .hidden a/b/c; ln -s $PBS_O_WORKDIR link; chmod 500 a/b\n\
                  clean_scratch; echo $? $(ls -A)\n\
                  SCRATCHDIR=$PBS_O_WORKDIR clean_scratch; echo $? $(ls $PBS_O_WORKDIR | grep kept)";
    let id = site.submit_job(&["-l", "select=1:scratch_local=1mb"], script);
    assert_eq!(site.read_job_stdout(&id), "0\n1 kept\n");
}

#[test]
fn reservations_are_created_listed_and_deleted() {
    let grid = Grid::builder().start_grid();
    let site = grid.get_site(1);
    let reserve_command = "pbs_rsub -R 209901010800 -D 1:00:00 -l select=1:ncpus=4 -N course";
    let output = build_command(site, reserve_command).expect_success();
    let [id, "CONFIRMED"] = split_fields(&output)[..] else { panic!("{output}") };
    build_command(site, reserve_command).expect_failure();
    assert_eq!(
        split_fields(build_command(site, "pbs_rstat").expect_success().lines().nth(2).unwrap())[3],
        "CO"
    );
    let full_output = build_command(site, &format!("pbs_rstat -f {id}")).expect_success();
    assert!(full_output.contains("\nreserve_start = Thu Jan  1 08:00:00 2099\n"), "{full_output}");

    let job = site.submit_job(&["-q", id, "-l", "walltime=60"], "true");
    assert_eq!(site.get_job(&job).queue.as_deref(), id.split('.').next());
    build_command(site, &format!("pbs_rdel {id}")).expect_success();
    assert_eq!(site.wait_for_completion(&job).exit_status, None);
    assert_command_fails(
        build_command(site, &format!("pbs_rdel {id}")),
        235,
        "Unknown Reservation Id",
    );
}
