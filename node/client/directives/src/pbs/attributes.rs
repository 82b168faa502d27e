//! Applies the `-W name=value` attributes.

use std::collections::{BTreeMap, BTreeSet};

use hansa_model::{
    CheckpointSpec, Dependency, DependencyKind, JobSpec, Recurrence, StagingEntry, ValueError,
};

use super::{OptionValue, outputs};
use crate::lexer::{split_items, strip_quotes};
use crate::{Error, ErrorKind, ParsedJob, SubmitContext, paths, values};

pub(super) fn apply_attributes(
    attributes: &BTreeMap<String, Vec<OptionValue>>,
    job: &mut ParsedJob,
    context: &dyn SubmitContext,
) -> Result<(), Error> {
    // Attributes are applied in name order, so `timezone` follows `cron`.
    for (name, values) in attributes {
        match name.as_str() {
            "depend" => job.spec.depend.clear(),
            "stagein" => job.spec.files.stage_in.clear(),
            "stageout" => job.spec.files.stage_out.clear(),
            _ => {}
        }
        for option_value in values {
            let option = format_args!("-W {name}");
            match set_attribute(name, &option_value.value, job, context) {
                Ok(true) => {}
                Ok(false) => {
                    return Err(option_value.create_error(ErrorKind::from_unsupported_option(
                        option,
                        "such attribute",
                    )));
                }
                Err(error) => {
                    return Err(
                        option_value.create_error(ErrorKind::from_illegal_value(option, error))
                    );
                }
            }
        }
    }
    Ok(())
}

/// Sets the attribute `name`. Returns false if `name` is unknown.
fn set_attribute(
    name: &str,
    value: &str,
    job: &mut ParsedJob,
    context: &dyn SubmitContext,
) -> Result<bool, ValueError> {
    let spec = &mut job.spec;
    let nonempty_value = Some(value).filter(|value| !value.is_empty());
    let create_prerequisite_error = |prerequisite| {
        ValueError::new("setting", value, format!("the attribute requires {prerequisite}"))
    };
    match name {
        "block" => job.block = values::parse_flag(value)?,
        "checkpoint_signal" => {
            spec.checkpoint.get_or_insert_default().signal =
                nonempty_value.map(CheckpointSpec::parse_signal).transpose()?;
        }
        "cron" => {
            let zone = spec.recurrence.take().map(|previous| previous.zone);
            let get_local_zone =
                || context.get_current_time().time_zone().iana_name().unwrap_or("UTC").into();
            let create_recurrence = |cron: &str| Recurrence {
                cron: cron.into(),
                zone: zone.unwrap_or_else(get_local_zone),
            };
            spec.recurrence = nonempty_value.map(create_recurrence);
        }
        "timezone" => {
            spec.recurrence.as_mut().ok_or_else(|| create_prerequisite_error("-W cron"))?.zone =
                value.into()
        }
        "depend" => spec.depend.extend(parse_dependencies(value)?),
        "group_list" => {
            spec.group =
                nonempty_value.map(values::select_default_entry).map(str::parse).transpose()?
        }
        "max_run_subjobs" => {
            spec.array.as_mut().ok_or_else(|| create_prerequisite_error("an array"))?.limit =
                Some(values::parse_positive_count(value)?);
        }
        "rerun_after" => {
            spec.rerun_after = nonempty_value.map(values::parse_time_limit).transpose()?
        }
        "sandbox" => {
            spec.files.sandbox = match value.to_ascii_uppercase().as_str() {
                "PRIVATE" => true,
                "HOME" => false,
                _ => return Err(ValueError::new("choice", value, "write PRIVATE or HOME")),
            };
            spec.files.stages_without_sandbox = !spec.files.sandbox;
        }
        "stagein" => add_staging_entries(
            parse_staging_entries(value, spec, context)?,
            &mut spec.files.stage_in,
        ),
        "stageout" => add_staging_entries(
            parse_staging_entries(value, spec, context)?,
            &mut spec.files.stage_out,
        ),
        "umask" => {
            let mask = u16::from_str_radix(value, 8).ok().filter(|mask| *mask <= 0o777);
            let create_error = || ValueError::new("umask", value, "write it in octal, as 022");
            spec.files.umask = Some(mask.ok_or_else(create_error)?);
        }
        "x" if value.eq_ignore_ascii_case("naccesspolicy:singlejob") => {
            spec.request.place.exclusive = true;
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Parses a dependency list of the form `type:id[:id...][,type:...]`.
fn parse_dependencies(list: &str) -> Result<Vec<Dependency>, ValueError> {
    let mut dependencies = Vec::new();
    for item in split_items(list, ',').filter(|item| !item.is_empty()) {
        let create_error = |cause| ValueError::new("dependency", item, cause);
        let (type_name, targets) =
            item.split_once(':').ok_or_else(|| create_error("write it as afterok:123"))?;
        // Torque has separate dependency types for arrays. They are treated as the ordinary types.
        let type_name = type_name.to_ascii_lowercase();
        let type_name = type_name
            .strip_suffix("startarray")
            .or(type_name.strip_suffix("array"))
            .unwrap_or(&type_name);
        if type_name == "on" {
            dependencies.push(Dependency::On(values::parse_positive_count(targets)?));
            continue;
        }
        let kind: DependencyKind =
            type_name.parse().map_err(|_| create_error("there is no such type"))?;
        let previous_count = dependencies.len();
        // Skip empty targets: scripts that build these lists in loops often leave an extra colon.
        for target in targets.split(':').filter(|target| !target.is_empty()) {
            dependencies.push(Dependency::Job(kind, target.trim().parse()?));
        }
        if dependencies.len() == previous_count {
            return Err(create_error("the dependency names no job"));
        }
    }
    Ok(dependencies)
}

/// Appends `new_entries` to `list` and removes duplicates, since the header and the command line
/// may name the same file.
fn add_staging_entries(new_entries: Vec<StagingEntry>, list: &mut Vec<StagingEntry>) {
    list.extend(new_entries);
    let mut seen = BTreeSet::new();
    list.retain(|entry| seen.insert((entry.execution.clone(), entry.storage.clone())));
}

/// Parses a staging list of the form `execution@host:storage,...`.
fn parse_staging_entries(
    list: &str,
    spec: &JobSpec,
    context: &dyn SubmitContext,
) -> Result<Vec<StagingEntry>, ValueError> {
    let parse_entry = |item: &str| {
        let (execution, remote) = strip_quotes(item).split_once('@')?;
        let (host, storage) = remote.split_once(':')?;
        let expanded = outputs::expand_pbs_variables(storage, spec, context);
        let mut absolute_path =
            paths::make_absolute(&expanded, context.get_working_directory(), context);
        if storage.ends_with('/') && !absolute_path.ends_with('/') {
            absolute_path.push('/');
        }
        let execution = outputs::expand_pbs_variables(execution, spec, context).into();
        let entry = StagingEntry { execution, host: host.into(), storage: absolute_path.into() };
        Some(entry).filter(|entry| !entry.execution.is_empty() && !storage.is_empty())
    };
    let syntax_hint = "write it as execution_path@host:storage_path";
    let list = split_items(list, ',').filter(|item| !item.is_empty());
    list.map(|item| {
        parse_entry(item).ok_or_else(|| ValueError::new("file to stage", item, syntax_hint))
    })
    .collect()
}
