//! Applies the working directory and output options: `-d`, `-w`, `-o`, `-e` and `-k`.

use hansa_model::{JobSpec, OutputStream};

use super::QsubOptions;
use crate::paths::{self, ARRAY_INDEX, JOB_ID};
use crate::{Error, ErrorKind, ParsedJob, SubmitContext};

pub(super) fn apply_output_options(
    options: &QsubOptions,
    job: &mut ParsedJob,
    context: &dyn SubmitContext,
) -> Result<(), Error> {
    let working_directory = context.get_working_directory();
    let expand_option_path = |letter, spec: &JobSpec| match options.flags.get(&letter) {
        Some(option_value) if option_value.value.is_empty() => Err(option_value.create_error(
            ErrorKind::from_illegal_value(format_args!("-{letter}"), "the path is empty"),
        )),
        option_value => Ok(option_value
            .map(|option_value| expand_pbs_variables(&option_value.value, spec, context))),
    };
    if let Some(directory) = expand_option_path('w', &job.spec)? {
        job.spec.files.submit_dir =
            paths::make_absolute(&directory, working_directory, context).into();
        job.set_variable("PBS_O_WORKDIR", job.spec.files.submit_dir.to_string());
    }
    if let Some(directory) = expand_option_path('d', &job.spec)? {
        let directory = paths::make_absolute(&directory, working_directory, context);
        job.spec.files.work_dir = Some(directory.as_str().into());
        job.set_variable("PBS_O_INITDIR", directory);
    }
    if let Some(queue) = job.spec.queue.clone() {
        job.set_variable("PBS_O_QUEUE", queue.as_str());
    }

    let keep_flag = options.flags.get(&'k');
    if let Some(option_value) =
        keep_flag.filter(|keep_option| !keep_option.value.chars().all(|c| "oedn".contains(c)))
    {
        return Err(option_value.create_error(ErrorKind::from_illegal_value(
            "-k",
            "use the letters o, e and d, or n",
        )));
    }
    let spec = &mut job.spec;
    for (letter, stream) in [('o', OutputStream::Stdout), ('e', OutputStream::Stderr)] {
        let is_kept = keep_flag.is_some_and(|keep_option| {
            keep_option.value.contains(letter) && !keep_option.value.contains('d')
        });
        if let Some(declared_path) = expand_option_path(letter, spec)? {
            let mut path = paths::resolve_output_path(&declared_path, working_directory, context);
            // Torque writes a separate output file for each task of an array.
            if options.flags.contains_key(&'t') && paths::is_shared_by_tasks(&path) {
                path = format!("{path}-{ARRAY_INDEX}");
            }
            paths::set_output_path(spec, stream, path);
        } else if let Some(home) =
            context.get_home_directory().filter(|_| is_kept && !spec.files.is_portable())
        {
            paths::set_output_path(
                spec,
                stream,
                paths::build_default_output_path(&home, spec, stream),
            );
        }
    }
    Ok(())
}

/// Expands PBS variables in `path`, as Torque does. OpenPBS leaves them unexpanded.
pub(super) fn expand_pbs_variables(
    path: &str,
    spec: &JobSpec,
    context: &dyn SubmitContext,
) -> String {
    paths::expand_variables(path, |name| match name {
        "PBS_JOBID" => Some(JOB_ID.into()),
        "PBS_ARRAYID" | "PBS_ARRAY_INDEX" if spec.array.is_some() => Some(ARRAY_INDEX.into()),
        "PBS_JOBNAME" => Some(spec.name.to_string()),
        "PBS_O_WORKDIR" => Some(spec.files.submit_dir.to_string()),
        "HOME" | "PBS_O_HOME" => context.get_home_directory(),
        "USER" | "LOGNAME" | "PBS_O_LOGNAME" => context.get_user_name(),
        _ => None,
    })
}
