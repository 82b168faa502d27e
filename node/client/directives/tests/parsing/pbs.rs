//! Tests of PBS and Torque options.

use hansa_model::{DurationMs, JobId, JobIdKind, JobNumber, OutputStream, TimestampMs};

use crate::{
    StubContext, assert_rejected, format_chunk_layout, get_job_variable, parse_job, parse_options,
    parse_script,
};

#[test]
fn resources_are_converted_to_chunks() {
    for (list, expected_chunks) in [
        ("ncpus=48,mem=190GB", "1:ncpus=48:mem=190gb free"),
        ("nodes=2:ppn=4,mem=16gb", "2:ncpus=4:mem=8gb:mpiprocs=4 scatter"),
        (
            "nodes=3,mem=1gb",
            "1:ncpus=1:mem=342mb:mpiprocs=1+2:ncpus=1:mem=341mb:mpiprocs=1 scatter",
        ),
        (
            "nodes=n7:ppn=2:gpu=1:ib:^cl_a#excl",
            "1:ncpus=2:ngpus=1:mpiprocs=2:cl_a=False:host=n7:ib=True free:excl",
        ),
        ("procs=3,pmem=1gb", "3:ncpus=1:mem=1gb:mpiprocs=1 free"),
        ("nodes=2,ncpus=8,gpus=1", "2:ncpus=4:ngpus=1:mpiprocs=1 scatter"),
        ("nodes=1:ppn=4,ncpus=1,vmem=2gb", "1:ncpus=4:mem=2gb:mpiprocs=4 free"),
        (
            "Select=ncpus=2:MEM=1G,Place=pack:exclhost:group=switch",
            "1:ncpus=2:mem=1gb pack:excl:group=switch",
        ),
        ("select=2:NCPUS=2", "2:ncpus=1 free"),
        (
            r#"'select=1:gpu_cap="sm_65,compute_70"'"#,
            r#"1:ncpus=1:gpu_cap="sm_65,compute_70" free"#,
        ),
    ] {
        assert_eq!(format_chunk_layout(&format!("#PBS -l {list}")), expected_chunks);
    }
    let spec =
        parse_job(&["-l", "storage=gdata/a+scratch/b,wd,matlab,pe=mpi,reserve=true"], "").spec;
    let job_wide: Vec<_> =
        spec.request.job_wide.iter().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(job_wide, ["matlab=True", "storage=gdata/a+scratch/b"]);
    assert_eq!(spec.files.work_dir.as_deref(), Some("/data/run"));
    assert!(spec.request.reserve && spec.request.parallel_environment == Some("mpi".into()));
}

#[test]
fn error_message_includes_line_and_cause() {
    assert_rejected(
        "#!/bin/sh\n\n#PBS -j both",
        "directive error: #PBS -j both (line 3: illegal -j value",
    );
    for (directive, expected_message) in [
        ("-l select=0", "Resource_List.select"),
        ("-l select=:ncpus=2", "Resource_List.select"),
        ("-l select=1:mem=1.5gb", "Illegal attribute or resource value select.mem"),
        ("-l select=1:ncpus=1:ncpus=2", "twice"),
        ("-l select=1:walltime=10", "select.walltime"),
        ("-l place=pack,mem=1gb", "cannot be used with place"),
        ("-l place=pack:scatter", "Resource_List.place"),
        ("-l nodes=1:ppn=x", "ppn"),
        ("-l nodes=1, mem=1gb", "\"mem=1gb\" is not an option"),
        ("-N 'a b'", "illegal -N value"),
        ("-N 'open", "not closed"),
        ("-N", "-N needs a value"),
        ("-J 5-1", "illegal -J value"),
        ("-J 1-3 -r n", "cannot be combined"),
        ("-v UNSET", "UNSET is not set"),
        ("-W depend=afterall:1", "no such type"),
        ("-W depend=afterok:", "names no job"),
        ("-W stagein=file", "execution_path@host:storage_path"),
        ("-W pwd=x", "-W pwd is not supported"),
        ("-c depth=2", "expected n, s, w, c"),
        ("-W checkpoint_signal=KILL", "use one of HUP"),
        ("-u bob", "-u is not supported"),
        ("-X", "-X is not supported"),
        ("-cwd", "Grid Engine's"),
        ("-y", "invalid option -y"),
    ] {
        assert_rejected(&format!("#PBS {directive}"), expected_message);
    }
    assert_rejected("#PBS_X=1", "directive error");
}

#[test]
fn command_line_overrides_script_directives() {
    let script = "#PBS -N script -l select=2:ncpus=2:mem=1gb,walltime=60 -v A=1\n\
                  #PBS -W depend=afterok:1\n#PBS -W depend=afterany:2[]:3[4].brno,on:2\n";
    let format_dependencies = |job: &hansa_directives::ParsedJob| {
        Vec::from_iter(job.spec.depend.iter().map(ToString::to_string))
    };
    assert_eq!(
        format_dependencies(&parse_job(&[], script)),
        ["afterok:1", "afterany:2[]", "afterany:3[4].brno", "on:2"]
    );

    let arguments =
        ["-Nline", "-lselect=1", "-l", "select=3", "-v", "B=2", "-Wdepend=afterokarray:9[]"];
    let job = parse_job(&arguments, script);
    assert_eq!(
        (job.spec.name.as_str(), job.spec.request.format_select().as_str()),
        ("line", "3:ncpus=1")
    );
    assert_eq!(job.spec.request.walltime, DurationMs::from_secs(60));
    assert_eq!((get_job_variable(&job, "A"), get_job_variable(&job, "B")), (None, Some("2")));
    assert_eq!(format_dependencies(&job), ["afterok:9[]"]);
}

#[test]
fn directive_prefix_can_be_changed_or_disabled() {
    let script = "#PBS -N usual\n#MY -N mine\n";
    assert_eq!(parse_job(&["-C", "#MY"], script).spec.name, "mine");
    assert_eq!(parse_job(&["-C", ""], script).spec.name, "job.sh");
}

#[test]
fn directive_after_first_command_produces_warning() {
    let warnings =
        parse_script(&[], "#PBS -N a\n: skipped\nset -e\n#PBS -N b\n#PBS -V\n").unwrap().warnings;
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(
        warning.starts_with("line 4: ") && warning.contains("first command (line 3)"),
        "{warning}"
    );
}

#[test]
fn extra_tokens_after_options_produce_warning() {
    let parsed = parse_script(&[], "#PBS -l walltime=60 one minute").unwrap();
    assert_eq!(parsed.warnings, ["line 1: the words from \"one\" on are ignored"]);
    assert_eq!(parsed.jobs[0].spec.request.walltime, DurationMs::from_secs(60));
}

#[test]
fn variables_are_set_and_copied() {
    let listed_job = parse_job(&["-v", r#"L='a,b',MODE,E=,N=005,T=it's,C=x\,y,Q="q=1""#], "");
    let values = ["L", "MODE", "E", "N", "T", "C", "Q", "PATH"]
        .map(|name| get_job_variable(&listed_job, name).unwrap_or("unset"));
    assert_eq!(values, ["a,b", "fast", "", "005", "it's", "x,y", "q=1", "unset"]);
    assert_eq!(get_job_variable(&listed_job, "PBS_O_WORKDIR"), Some("/data/run"));

    let copy_all_job = parse_job(&["-v", "MODE=slow", "-V"], "");
    assert_eq!(
        ["PATH", "MODE", "PBS_JOBID"].map(|name| get_job_variable(&copy_all_job, name)),
        [Some("/bin"), Some("slow"), None]
    );
}

#[test]
fn output_paths_are_absolute() {
    for (options, expected_path) in [
        ("-J 1-9", "/data/run/job.sh.o7.3"),
        ("-o logs", "/data/run/logs/7[3].brno.OU"),
        ("-o new/", "/data/run/new/7[3].brno.OU"),
        ("-o login:./out", "/data/run/out"),
        ("-o other:/tmp/out", "/tmp/out"),
        ("-o at-12:30.log", "/data/run/at-12:30.log"),
        ("-N x -o ~/${PBS_JOBNAME}.$PBS_JOBID.$OTHER", "/home/ann/x.7[3].brno.$OTHER"),
        ("-t 3 -o out", "/data/run/out-3"),
        ("-t 3 -o /dev/null", "/dev/null"),
        ("-J 1-9 -k oe", "/home/ann/job.sh.o7.3"),
    ] {
        let id =
            JobId { site: "brno".parse().unwrap(), number: JobNumber(7), kind: JobIdKind::Task(3) };
        let spec = parse_job(&[], &format!("#PBS {options}")).spec;
        assert_eq!(spec.get_output_path(&id, OutputStream::Stdout), expected_path, "{options}");
    }
}

#[test]
fn partial_start_time_resolves_to_next_occurrence() {
    for (input, expected_text) in [
        ("1200", "2027-03-15T11:00:00Z"),
        ("1159.30", "2027-03-16T10:59:30Z"),
        ("140800", "2027-04-14T07:00:00Z"),
        ("02010000", "2028-01-31T23:00:00Z"),
        ("203001020304.05", "2030-01-02T02:04:05Z"),
    ] {
        let expected =
            TimestampMs(expected_text.parse::<jiff::Timestamp>().unwrap().as_millisecond());
        assert_eq!(parse_job(&["-a", input], "").spec.start_after, Some(expected), "{input}");
    }
    for invalid_time in ["2460", "02300000", "12", "noon", "1200.5"] {
        assert_rejected(&format!("#PBS -a {invalid_time}"), "illegal -a value");
    }
}

#[test]
fn commas_within_attribute_value_are_preserved() {
    let list = "cron=0,30 8 * * 1,5,timezone=Europe/Prague,stagein=a@h:in,b@h:/x,umask=027";
    let spec = parse_job(&["-W", list], "").spec;
    let recurrence = spec.recurrence.unwrap();
    assert_eq!([recurrence.cron, recurrence.zone], ["0,30 8 * * 1,5", "Europe/Prague"]);
    assert_eq!(
        Vec::from_iter(spec.files.stage_in.iter().map(|entry| &entry.storage)),
        ["/data/run/in", "/x"]
    );
    assert_eq!(spec.files.umask, Some(0o27));
}

#[test]
fn qalter_changes_only_specified_fields() {
    let original_spec =
        parse_job(&[], "#PBS -l nodes=2:ppn=2,mem=4gb,walltime=60,matlab=1 -m be -M a@b").spec;
    let alter_spec = |arguments| {
        parse_options(arguments).unwrap().alter_spec(&original_spec, &StubContext).unwrap().0
    };
    assert_eq!(alter_spec(&[]), original_spec);
    assert_eq!(
        alter_spec(&["-l", "mem=8gb"]).request.format_select(),
        "2:ncpus=2:mem=4gb:mpiprocs=2"
    );
    assert_eq!(
        alter_spec(&["-l", "nodes=4"]).request.format_select(),
        "4:ncpus=1:mem=1gb:mpiprocs=1"
    );
    assert_eq!(
        alter_spec(&["-l", "pmem=3gb"]).request.format_select(),
        "2:ncpus=2:mem=6gb:mpiprocs=2"
    );
    assert!(
        parse_options(&["-v", "A=1"]).unwrap().alter_spec(&original_spec, &StubContext).is_err()
    );
    let leased_spec = parse_job(&[], "#PBS -W rerun_after=60").spec;
    assert_eq!(
        parse_options(&["-r", "n"])
            .unwrap()
            .alter_spec(&leased_spec, &StubContext)
            .unwrap()
            .0
            .rerun_after,
        None
    );
    assert!(alter_spec(&["-l", "matlab="]).request.job_wide.is_empty());
    let mut renamed_spec = alter_spec(&["-N", "new"]);
    assert_eq!(std::mem::replace(&mut renamed_spec.name, original_spec.name.clone()), "new");
    assert_eq!(renamed_spec, original_spec);
}

#[test]
fn site_list_and_destination_select_sites() {
    for (arguments, expected_sites) in [
        (&["-l", "site=b,a,walltime=60"][..], Some("a,b")),
        (&["-l", "ncpus=2,Site=^c,^d"], Some("^c,^d")),
        (&["-l", "site=\"a,b\""], Some("a,b")),
        (&["-l", "site="], None),
        (&["-q", "grid"], None),
        (&["-q", "grid@a.example.org:15001"], Some("a.example.org")),
        (&["-q", "@a", "-l", "site=a,b"], Some("a")),
    ] {
        let sites = parse_job(arguments, "").spec.request.sites;
        assert_eq!(sites.format_option().as_deref(), expected_sites, "{arguments:?}");
    }
    assert_rejected("#PBS -l site=^a,b", "either allowed sites");
    assert_rejected("#PBS -l site=a/b", "site name");
    assert_rejected("#PBS -q grid@a -l site=^a", "excludes site a");
    assert_rejected("#PBS -l select=1:site=a", "site");
}
