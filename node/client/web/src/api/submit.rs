//! HTTP equivalents of `qsub` and `qalter`. The request body replaces the submitting process's
//! environment.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use hansa_directives::{JobSource, QsubOperands, QsubOptions, SubmitContext};
use hansa_model::{JobRef, JobSpec, UserName};
use jiff::ZonedDateTime;
use nix::unistd::{User, gethostname};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{JsonResult, OperationResult};
use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    OpenApiRouter::new().routes(routes!(submit_job)).routes(routes!(alter_job))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Submission)]
struct SubmitRequest {
    /// The job script, with directives in any dialect that `qsub` supports.
    #[schema(example = "#!/bin/sh\n#PBS -l walltime=60\nhostname\n")]
    script: String,
    /// `qsub` options, one argument per element. They override the script's directives. End a
    /// directory path with `/`.
    #[serde(default)]
    #[schema(example = json!(["-N", "hello"]))]
    options: Vec<String>,
    /// The submit directory. Defaults to the caller's home directory.
    directory: Option<String>,
    /// The variables available to `-v` and `-V`.
    #[serde(default)]
    environment: BTreeMap<String, String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Accepted)]
struct SubmitResponse {
    id: String,
    /// The ids of the steps after the first, for a LoadLeveler script.
    later_steps: Vec<String>,
    /// The verifier's corrections and warnings.
    notes: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Alteration)]
struct JobUpdateRequest {
    /// `qalter` options, one argument per element. `-q` moves the job to another queue.
    #[schema(example = json!(["-l", "walltime=2:00:00"]))]
    options: Vec<String>,
}

/// The submit context of an HTTP request. It never exposes the server's own directory, environment
/// or files.
struct HttpSubmitContext {
    user: String,
    host: String,
    directory: String,
    environment: BTreeMap<String, String>,
}

impl HttpSubmitContext {
    fn new(
        user: &UserName,
        directory: Option<String>,
        mut environment: BTreeMap<String, String>,
    ) -> Result<Self, ApiError> {
        let account = User::from_name(user.as_str()).ok().flatten();
        let home_directory = account.map(|account| account.dir.to_string_lossy().into_owned());
        let directory = directory.or(home_directory.clone()).filter(|path| path.starts_with('/'));
        let directory = directory.ok_or_else(|| {
            ApiError::new_bad_request("the directory field must be an absolute path")
        })?;
        if let Some(home_directory) = home_directory {
            environment.entry("HOME".into()).or_insert(home_directory);
        }
        let host =
            gethostname().map_err(ApiError::new_internal_error)?.to_string_lossy().into_owned();
        Ok(Self { user: user.to_string(), host, directory, environment })
    }
}

impl SubmitContext for HttpSubmitContext {
    fn get_working_directory(&self) -> &str {
        &self.directory
    }

    fn get_hostname(&self) -> &str {
        &self.host
    }

    fn get_user_name(&self) -> Option<String> {
        Some(self.user.clone())
    }

    fn get_variable(&self, name: &str) -> Option<Vec<u8>> {
        self.environment.get(name).map(|value| value.clone().into_bytes())
    }

    fn list_variables(&self) -> Vec<(String, Vec<u8>)> {
        self.environment
            .iter()
            .map(|(name, value)| (name.clone(), value.clone().into_bytes()))
            .collect()
    }

    fn is_directory(&self, _: &str) -> bool {
        false
    }

    fn get_current_time(&self) -> ZonedDateTime {
        ZonedDateTime::now()
    }
}

fn parse_options(arguments: &[String]) -> Result<QsubOptions, ApiError> {
    match QsubOptions::parse_arguments(arguments)? {
        (options, QsubOperands::None) if !options.is_interactive() => Ok(options),
        _ => Err(ApiError::new_bad_request("options must not contain an operand or -I")),
    }
}

/// Applies `qalter` `options` to `spec`. Returns the new spec and any warnings.
pub(super) fn apply_alter_options(
    spec: &JobSpec,
    owner: &UserName,
    options: &[String],
) -> Result<(JobSpec, Vec<String>), ApiError> {
    let context =
        HttpSubmitContext::new(owner, Some(spec.files.submit_dir.to_string()), BTreeMap::new())?;
    Ok(parse_options(options)?.alter_spec(spec, &context)?)
}

/// Submit a job
#[utoipa::path(post, operation_id = "submit", path = "/jobs", tag = "jobs", responses((status = CREATED, body = SubmitResponse)))]
async fn submit_job(
    session: HttpSession,
    Json(submission): Json<SubmitRequest>,
) -> Result<(StatusCode, Json<SubmitResponse>), ApiError> {
    let SubmitRequest { script, options, directory, environment } = submission;
    let user = session.caller.name.clone();
    let response = session.run_with_client(move |client| {
        let source = JobSource::Script { name: None, text: script.as_bytes() };
        let context = HttpSubmitContext::new(&user, directory, environment)?;
        let parsed = hansa_directives::parse_jobs(source, &parse_options(&options)?, &context)?;
        if parsed.jobs.iter().any(|job| job.block || job.spec.interactive.is_some()) {
            return Err(ApiError::new_bad_request(
                "-I and -W block are not supported over HTTP; to wait for the job, use wait_s",
            ));
        }
        let submitted = client.submit_jobs(parsed.jobs)?;
        let notes = submitted.iter().flat_map(|job| job.notes.clone());
        let notes = parsed.warnings.into_iter().chain(notes).collect();
        let mut ids = submitted.iter().map(|job| job.id.to_string());
        Ok(SubmitResponse { id: ids.next().unwrap_or_default(), later_steps: ids.collect(), notes })
    });
    Ok((StatusCode::CREATED, Json(response.await?)))
}

/// Alter or move a job
#[utoipa::path(patch, operation_id = "alter", path = "/jobs/{id}", tag = "jobs", responses((status = OK, body = OperationResult)))]
async fn alter_job(
    session: HttpSession,
    Path(id): Path<String>,
    Json(update): Json<JobUpdateRequest>,
) -> JsonResult<OperationResult> {
    let id: JobRef = id.parse()?;
    let result = session.run_with_client(move |client| {
        let status = client.get_job_status(&id)?;
        let (spec, mut notes) =
            apply_alter_options(&status.spec, &status.owner.name, &update.options)?;
        notes.extend(client.alter_job(&status, spec)?);
        Ok(OperationResult { notes, ..OperationResult::default() })
    });
    result.await.map(Json)
}
