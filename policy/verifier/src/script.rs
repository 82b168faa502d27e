//! Converts a verifier script's result into corrections and rejections.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hansa_model::JobSpec;
use hansa_model::policy::ScriptsConfig;
use hansa_scripts::{FieldChange, ScriptError, Submitter, VerifyResult, VerifyScript};

use crate::{Correction, Rejection, RemoteJobError};

pub(crate) struct ScriptVerifier {
    /// "the site's" or "your". Identifies the script's owner in messages.
    owner_label: &'static str,
    script: Mutex<VerifyScript>,
}

impl ScriptVerifier {
    pub fn new(
        owner_label: &'static str,
        path: &str,
        source: &str,
        limits: &ScriptsConfig,
    ) -> Self {
        Self { owner_label, script: Mutex::new(VerifyScript::new(path, source, limits.into())) }
    }

    pub fn check_script_loads(&self) -> Result<(), ScriptError> {
        self.lock_script().check_script_loads()
    }

    /// Runs the script on `spec`, and returns whether it changed the job.
    pub fn apply_script(
        &self,
        submitter: Submitter,
        spec: &mut JobSpec,
        corrections: &mut Vec<Correction>,
    ) -> Result<bool, Rejection> {
        let (changes, notes) = self.run_script(submitter, spec)?;
        for FieldChange { field, new_value } in &changes {
            let message = format!("{} verifier sets {field} to {new_value}", self.owner_label);
            corrections.push(Correction::new_reported("script", message));
        }
        corrections
            .extend(notes.into_iter().map(|note| Correction::new_reported("script-note", note)));
        if !changes.is_empty() {
            spec.validate_options().map_err(|error| self.build_failure_rejection(&error))?;
        }
        Ok(!changes.is_empty())
    }

    /// Runs the script on a remote job. Such a job is never modified, so a change to its resource
    /// request is a rejection.
    pub fn check_remote_job(
        &self,
        submitter: Submitter,
        spec: &mut JobSpec,
    ) -> Result<(), RemoteJobError> {
        const IGNORED_FIELDS: [&str; 4] = ["account", "priority", "reserve", "soft_walltime"];
        let (changes, _) = self.run_script(submitter, spec)?;
        match changes.iter().find(|change| !IGNORED_FIELDS.contains(&change.field)) {
            Some(FieldChange { field, new_value }) => {
                Err(RemoteJobError::ModifiedByScript { field, value: new_value.to_string() })
            }
            None => Ok(()),
        }
    }

    fn run_script(
        &self,
        submitter: Submitter,
        spec: &mut JobSpec,
    ) -> Result<(Vec<FieldChange>, Vec<String>), Rejection> {
        match self
            .lock_script()
            .verify_job(submitter, spec)
            .map_err(|error| self.build_failure_rejection(&error))?
        {
            VerifyResult::Accepted { changes, notes } => Ok((changes, notes)),
            VerifyResult::Rejected { reason, message } => {
                Err(Rejection::new_rejected(reason.as_deref().unwrap_or("script"), message))
            }
        }
    }

    fn build_failure_rejection(&self, cause: &dyn std::error::Error) -> Rejection {
        Rejection::new_rejected(
            "script-broken",
            format!("{} verifier failed: {cause}", self.owner_label),
        )
    }

    fn lock_script(&self) -> MutexGuard<'_, VerifyScript> {
        self.script.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
