//! Calls a script's `verify(job)`, which may modify the job and call `note` and `reject`.

use std::fmt::Display;

use hansa_model::{DurationMs, JobSpec, Text};
use mlua::{Lua, Value};

use crate::job::{self, JobTable, Submitter};
use crate::sandbox::{self, Sandbox, SandboxLimits, ScriptError, sanitize_message};

const MAX_NOTES: usize = 16;
const MAX_REASON_BYTES: usize = 32;

pub struct VerifyScript(Sandbox);

#[derive(Debug, PartialEq, Eq)]
pub enum VerifyResult {
    Accepted { changes: Vec<FieldChange>, notes: Vec<String> },
    Rejected { reason: Option<Text>, message: String },
}

#[derive(Debug, PartialEq, Eq)]
pub struct FieldChange {
    /// The field's name in the `job` table.
    pub field: &'static str,
    pub new_value: String,
}

/// The notes and rejection that the script has emitted during the current call.
#[derive(Default)]
struct ScriptOutput {
    notes: Vec<String>,
    rejection: Option<VerifyResult>,
}

impl VerifyScript {
    /// The script is loaded when it is first used.
    pub fn new(path: &str, source: &str, limits: SandboxLimits) -> Self {
        Self(Sandbox::new(path, source, limits, register_verifier_globals))
    }

    pub fn check_script_loads(&mut self) -> Result<(), ScriptError> {
        self.0.run_operation(get_verify_function).map(drop)
    }

    /// Runs `verify(job)`. Modifies `spec` only if the script accepts the job.
    pub fn verify_job(
        &mut self,
        submitter: Submitter,
        spec: &mut JobSpec,
    ) -> Result<VerifyResult, ScriptError> {
        let before = JobTable::from_spec(submitter, spec);
        let (result, _) = self.0.run_operation(|lua| call_verify_function(lua, &before))?;
        let (after, notes) = match result {
            Ok(accepted) => accepted,
            Err(rejection) => return Ok(rejection),
        };
        if let Some(field) = find_read_only_change(&before, &after) {
            return Err(self.0.build_error(&format!("job.{field} cannot be changed")));
        }
        Ok(VerifyResult::Accepted { changes: apply_changes(&before, after, spec), notes })
    }
}

fn register_verifier_globals(lua: &Lua) -> mlua::Result<()> {
    fn update_output(lua: &Lua, update: impl FnOnce(&mut ScriptOutput)) -> mlua::Result<()> {
        let output = lua.app_data_mut::<ScriptOutput>().map(|mut output| update(&mut output));
        output
            .ok_or_else(|| mlua::Error::runtime("note and reject may be called only within verify"))
    }
    let note = |lua: &Lua, message: String| {
        update_output(lua, |output| {
            output
                .notes
                .extend((output.notes.len() < MAX_NOTES).then(|| sanitize_message(&message)))
        })
    };
    let reject = |lua: &Lua, (message, reason): (String, Option<String>)| {
        if reason.as_deref().is_some_and(|reason| !is_valid_reason(reason)) {
            return Err(mlua::Error::runtime(
                "the reason must be a short name such as \"too-wide\"",
            ));
        }
        let rejection = VerifyResult::Rejected {
            reason: reason.map(Text::from),
            message: sanitize_message(&message),
        };
        update_output(lua, |output| _ = output.rejection.get_or_insert(rejection))
    };
    lua.globals().set("note", lua.create_function(note)?)?;
    lua.globals().set("reject", lua.create_function(reject)?)
}

fn is_valid_reason(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=MAX_REASON_BYTES).contains(&text.len()) && text.bytes().all(is_allowed)
}

fn get_verify_function(lua: &Lua) -> mlua::Result<mlua::Function> {
    sandbox::get_global_function(lua, "verify")?
        .ok_or_else(|| mlua::Error::runtime("the script defines no global function verify(job)"))
}

/// Calls `verify(job)`, and returns either the modified job and the notes, or the rejection.
fn call_verify_function(
    lua: &Lua,
    job: &JobTable,
) -> mlua::Result<Result<(JobTable, Vec<String>), VerifyResult>> {
    let table = job::to_lua_table(lua, job)?;
    lua.set_app_data(ScriptOutput::default());
    let returned: Value = get_verify_function(lua)?.call(&table)?;
    let output = lua.remove_app_data::<ScriptOutput>().unwrap_or_default();
    if let Some(rejection) = output.rejection {
        return Ok(Err(rejection));
    }
    // A script that returns `false` probably intends a rejection, so a return value must not count
    // as acceptance.
    if !returned.is_nil() {
        return Err(mlua::Error::runtime(
            "verify must return nothing; to reject the job, call reject",
        ));
    }
    let job = serde_path_to_error::deserialize(mlua::serde::Deserializer::new(table));
    let job = job.map_err(|error| {
        let cause = match error.inner() {
            mlua::Error::DeserializeError(cause) => cause.clone(),
            other => other.to_string(),
        };
        let cause = cause.split(", expected one of").next().unwrap_or_default();
        mlua::Error::runtime(format!("job.{}: {cause}", error.path()))
    })?;
    Ok(Ok((job, output.notes)))
}

fn find_read_only_change(before: &JobTable, after: &JobTable) -> Option<&'static str> {
    let fields = [
        ("user", before.user == after.user),
        ("site", before.site == after.site),
        ("guest", before.guest == after.guest),
        ("group", before.group == after.group),
        ("groups", before.groups == after.groups),
        ("ncpus, a sum over job.chunks,", before.ncpus == after.ncpus),
        ("mem, a sum over job.chunks,", before.mem == after.mem),
        ("ngpus, a sum over job.chunks,", before.ngpus == after.ngpus),
        ("name", before.name == after.name),
        ("tasks", before.tasks == after.tasks),
        ("interactive", before.interactive == after.interactive),
    ];
    fields.into_iter().find(|(_, is_same)| !is_same).map(|(field, _)| field)
}

fn apply_changes(before: &JobTable, after: JobTable, spec: &mut JobSpec) -> Vec<FieldChange> {
    let mut changes = FieldChangeList::default();
    let request = &mut spec.request;
    changes.set_field("queue", &mut spec.queue, after.queue, format_optional);
    changes.set_field("project", &mut spec.project, after.project, format_optional);
    changes.set_field("account", &mut spec.account, after.account, format_optional);
    changes.set_field("priority", &mut spec.priority, after.priority, i16::to_string);
    changes.set_field("exclusive", &mut request.place.exclusive, after.exclusive, bool::to_string);
    changes.set_field("reserve", &mut request.reserve, after.reserve, bool::to_string);
    let environment = after.parallel_environment;
    changes.set_field(
        "parallel_environment",
        &mut request.parallel_environment,
        environment,
        format_optional,
    );
    changes.set_field(
        "resources",
        &mut request.job_wide,
        job::to_model_resources(&after.resources),
        |resources| {
            let pairs: Vec<_> =
                resources.iter().map(|(name, new_value)| format!("{name}={new_value}")).collect();
            pairs.join(",")
        },
    );
    // The `job` table holds rounded values of `walltime`, `soft_walltime` and `chunks`, so each is
    // applied only if the script changed it.
    if after.walltime != before.walltime {
        let walltime = DurationMs::from_secs(after.walltime);
        changes.set_field("walltime", &mut request.walltime, walltime, DurationMs::to_string);
    }
    if after.soft_walltime != before.soft_walltime {
        let soft_walltime = after.soft_walltime.map(DurationMs::from_secs);
        changes.set_field(
            "soft_walltime",
            &mut spec.limits.soft_walltime,
            soft_walltime,
            format_optional,
        );
    }
    if after.chunks != before.chunks {
        let chunks = after.chunks.iter().map(Into::into).collect();
        changes.set_field("chunks", &mut request.chunks, chunks, |chunks| {
            chunks.iter().map(ToString::to_string).collect::<Vec<_>>().join("+")
        });
    }
    changes.0
}

#[derive(Default)]
struct FieldChangeList(Vec<FieldChange>);

impl FieldChangeList {
    fn set_field<T: PartialEq>(
        &mut self,
        field: &'static str,
        target: &mut T,
        new_value: T,
        format_value: fn(&T) -> String,
    ) {
        if *target != new_value {
            self.0.push(FieldChange {
                field,
                new_value: sanitize_message(&format_value(&new_value)),
            });
            *target = new_value;
        }
    }
}

fn format_optional<T: Display>(value: &Option<T>) -> String {
    value.as_ref().map_or_else(|| "none".into(), T::to_string)
}
