//! Makes declared paths absolute, and expands the variables that each dialect allows in them.

use hansa_model::{JobSpec, OutputStream};

use crate::SubmitContext;

/// Placeholders that are replaced once the job has its [`JobId`](hansa_model::JobId).
pub(crate) const JOB_ID: &str = "^job_id^";
pub(crate) const JOB_NUMBER: &str = "^job_number^";
pub(crate) const ARRAY_INDEX: &str = "^array_index^";

/// Expansion stops substituting once the result has this many bytes, which is far above any job's
/// size limit.
const MAX_EXPANDED_BYTES: usize = 1 << 20;

/// Replaces each `$NAME`, `${NAME}` and `$(NAME)` for which `lookup` returns a value.
pub(crate) fn expand_variables(text: &str, lookup: impl Fn(&str) -> Option<String>) -> String {
    let mut segments = text.split('$');
    let mut expanded = segments.next().unwrap_or_default().to_owned();
    for segment in segments {
        let split_bracketed = |open, close| segment.strip_prefix(open)?.split_once(close);
        let end = segment.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let unbracketed = segment.split_at(end.unwrap_or(segment.len()));
        let (name, rest) =
            split_bracketed('{', '}').or_else(|| split_bracketed('(', ')')).unwrap_or(unbracketed);
        match lookup(name).filter(|_| expanded.len() < MAX_EXPANDED_BYTES) {
            Some(value) => expanded.extend([&value, rest]),
            None => expanded.extend(["$", segment]),
        }
    }
    expanded
}

/// Resolves `path` against `base`, expands `~` and removes `.` components. `..` is kept, because
/// resolving it requires the filesystem.
pub(crate) fn make_absolute(path: &str, base: &str, context: &dyn SubmitContext) -> String {
    let home_relative =
        path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
    let absolute_path =
        match home_relative.and_then(|rest| Some(context.get_home_directory()? + rest)) {
            Some(absolute_path) => absolute_path,
            None if path.starts_with('/') => path.to_owned(),
            None => format!("{base}/{path}"),
        };
    let parts = absolute_path.split('/').filter(|part| !matches!(*part, "" | "."));
    let normalized: String = parts.flat_map(|part| ["/", part]).collect();
    if normalized.is_empty() { "/".into() } else { normalized }
}

/// Resolves an output's `[host:]path` to an absolute path, with a trailing `/` if it is a
/// directory.
pub(crate) fn resolve_output_path(
    declared_path: &str,
    base: &str,
    context: &dyn SubmitContext,
) -> String {
    let is_local_host = |host: &str| {
        ["", "localhost"].contains(&host)
            || context.get_hostname().split('.').next() == host.split('.').next()
    };
    let path = match declared_path.split_once(':') {
        Some((host, path))
            if !host.contains('/') && (path.starts_with('/') || is_local_host(host)) =>
        {
            path
        }
        _ => declared_path,
    };
    let absolute_path = make_absolute(path, base, context);
    let is_directory = path.ends_with('/') || context.is_directory(&absolute_path);
    if is_directory && !absolute_path.ends_with('/') { absolute_path + "/" } else { absolute_path }
}

pub(crate) fn is_shared_by_tasks(output: &str) -> bool {
    let is_per_task = [ARRAY_INDEX, JOB_ID].iter().any(|placeholder| output.contains(placeholder));
    !is_per_task && !output.ends_with('/') && !output.starts_with("/dev/")
}

/// Returns the path of the default output file name, such as `name.o123`, in `directory`.
pub(crate) fn build_default_output_path(
    directory: &str,
    spec: &JobSpec,
    stream: OutputStream,
) -> String {
    let letter = if stream == OutputStream::Stdout { 'o' } else { 'e' };
    let task = if spec.array.is_some() { format!(".{ARRAY_INDEX}") } else { String::new() };
    format!("{}/{}.{letter}{JOB_NUMBER}{task}", directory.trim_end_matches('/'), spec.name)
}

pub(crate) fn set_output_path(spec: &mut JobSpec, stream: OutputStream, path: String) {
    *get_output_path_mut(spec, stream) = Some(path.into());
}

pub(crate) fn get_output_path_mut(
    spec: &mut JobSpec,
    stream: OutputStream,
) -> &mut Option<hansa_model::Text> {
    match stream {
        OutputStream::Stdout => &mut spec.files.stdout,
        OutputStream::Stderr => &mut spec.files.stderr,
    }
}
