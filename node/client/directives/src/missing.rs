//! Warns about paths that a job needs but that do not exist at submission.

use std::path::Path;

use hansa_model::Text;

use crate::paths::{ARRAY_INDEX, JOB_ID};
use crate::{ParsedJob, SubmitContext};

/// Maximum number of array tasks whose paths are checked, which bounds submit latency.
const MAX_CHECKED_TASKS: usize = 1000;

/// Returns one warning per missing path. Jobs with dependencies are skipped, because an earlier job
/// may create their files.
pub(crate) fn find_missing_paths(job: &ParsedJob, context: &dyn SubmitContext) -> Vec<String> {
    if !job.spec.depend.is_empty()
        || !job.step_dependencies.is_empty()
        || !job.name_dependencies.is_empty()
    {
        return Vec::new();
    }
    let files = &job.spec.files;
    let sources = files.stage_in.iter().map(|entry| {
        let is_pattern = entry.storage.rsplit('/').next().is_some_and(is_pattern);
        (
            "the stage-in source",
            if is_pattern { get_directory(&entry.storage) } else { &entry.storage },
        )
    });
    let stage_out_paths = files.stage_out.iter().map(|entry| &entry.storage);
    let outputs = [&files.stdout, &files.stderr].into_iter().flatten().chain(stage_out_paths);
    let directories = outputs.map(|path| ("the output directory", get_directory(path)));
    let format_warning = |(description, path): (&str, &str)| {
        let mut paths =
            expand_task_paths(job, path).into_iter().filter(|path| context.is_missing(path));
        let (first_path, other_count) = (paths.next()?, paths.count());
        let suffix = if other_count > 0 {
            format!(", nor do {other_count} paths of other tasks")
        } else {
            String::new()
        };
        Some(format!("{description} {first_path} does not exist{suffix}"))
    };
    sources
        .chain(directories)
        .filter(|(_, path)| !path.contains(JOB_ID))
        .filter_map(format_warning)
        .collect()
}

fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?'])
}

/// Returns the directory part of `path`. A path that ends with `/` is itself the directory.
fn get_directory(path: &Text) -> &str {
    path.rsplit_once('/').map_or("", |(directory, _)| directory)
}

fn expand_task_paths(job: &ParsedJob, path: &str) -> Vec<String> {
    match &job.spec.array {
        _ if !Path::new(path).is_absolute() => Vec::new(),
        Some(array) if path.contains(ARRAY_INDEX) => {
            let indices = array.tasks.iter_indices().take(MAX_CHECKED_TASKS);
            indices.map(|index| path.replace(ARRAY_INDEX, &index.to_string())).collect()
        }
        _ => vec![path.into()],
    }
}
