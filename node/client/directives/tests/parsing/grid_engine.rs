//! Tests of Grid Engine directives.

use hansa_directives::Dialect;
use hansa_model::{JobId, JobIdKind, JobNumber, OutputStream};

use crate::{assert_rejected, format_chunk_layout, get_job_variable, parse_job, parse_script};

#[test]
fn slots_are_converted_to_chunks() {
    for (options, expected_chunks) in [
        ("-pe smp 8 -l h_vmem=2G", "8:ncpus=1:mem=2gb:ompthreads=8 pack"),
        ("-l h_vmem=1.5G,mem_free=1G -pe mpi 4-16", "4:ncpus=1:mem=1536mb free"),
        (
            "-pe smp.pe 3 -l gpu=1,exclusive",
            "1:ncpus=1:ngpus=1:ompthreads=3+2:ncpus=1:ompthreads=3 pack:excl",
        ),
        ("-q all.q@n7 -l mem_free=512M", "1:ncpus=1:mem=512mb:host=n7 free"),
        ("-l h_vmem=1G -l h_vmem=2G -soft -l h_vmem=9G#wish", "1:ncpus=1:mem=2gb free"),
    ] {
        assert_eq!(format_chunk_layout(&format!("#$ {options}")), expected_chunks);
    }
}

#[test]
fn output_path_is_relative_to_working_directory() {
    for (options, expected_path) in [
        ("-N a", "/home/ann/a.o7"),
        ("-N a -cwd", "/data/run/a.o7"),
        ("-N a -cwd -o logs", "/data/run/logs/a.o7"),
        ("-N a -wd /w -o $JOB_NAME.$JOB_ID.$TASK_ID", "/w/a.7.undefined"),
    ] {
        let id =
            JobId { site: "brno".parse().unwrap(), number: JobNumber(7), kind: JobIdKind::Job };
        let spec = parse_job(&[], &format!("#$ {options}")).spec;
        assert_eq!(spec.get_output_path(&id, OutputStream::Stdout), expected_path, "{options}");
    }
}

#[test]
fn directives_set_environment_variables_and_dependencies() {
    let job = parse_job(
        &["-N", "line"],
        "#$ -t 5-50:5 -tc 2 -pe mpi 4 -R y -hold_jid 12,pre*_a -v A=1\n#$ -v UNSET,MODE",
    );
    let names =
        ["JOB_NAME", "NSLOTS", "SGE_TASK_ID", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE", "A", "MODE"];
    assert_eq!(
        names.map(|name| get_job_variable(&job, name).unwrap()),
        ["line", "4", "^array_index^", "50", "5", "1", "fast"]
    );
    assert_eq!((job.spec.array.as_ref().unwrap().limit, job.spec.request.reserve), (Some(2), true));
    assert_eq!(job.spec.depend[0].to_string(), "afterany:12");
    let depends_on =
        |name| hansa_model::policy::GlobPattern::matches_any(&job.name_dependencies, name);
    assert!(depends_on("pre_1_a") && !depends_on("pre_1_b"));
}

#[test]
fn unsupported_or_invalid_option_is_rejected_by_name() {
    for (options, expected_message) in [
        ("-ckpt blcr", "-ckpt is not supported"),
        ("-b y", "-b y is not supported"),
        ("-l h_rt=soon", "h_rt"),
        ("-l h_vmem=4X", "h_vmem"),
        ("-pe smp", "-pe needs a value"),
        ("-t 0-3", "from 1"),
        ("-j maybe", "illegal -j value"),
        ("-frobnicate", "invalid option -frobnicate"),
    ] {
        assert_rejected(&format!("#$ {options}"), expected_message);
    }
}

#[test]
fn dialect_is_not_selected_for_pbs_scripts_or_plain_comments() {
    for script in ["#PBS -N a\n#$ -bad", "#$HOME/bin/old\n# @author someone\n# @param x = 1"] {
        assert_eq!(parse_script(&[], script).unwrap().dialect, Dialect::Pbs);
    }
}
