//! Runs a user's client-side verifier script before the job is sent to the site.

use std::io::{self, Read, Write};
use std::path::Path;

use hansa_model::limits::MAX_FRAME_BYTES;
use hansa_model::policy::ScriptsConfig;
use hansa_model::{Caller, JobSpec, RequestError, codec};
use hansa_scripts::Submitter;

use crate::script::ScriptVerifier;
use crate::{Correction, Rejection, load};

pub fn verify_with_client_script(
    path: &Path,
    caller: &Caller,
    spec: &mut JobSpec,
) -> Result<Vec<Correction>, Rejection> {
    let name = path.to_string_lossy();
    let source = load::read_text_file(path).map_err(|error| {
        Rejection::new_rejected(
            "script-broken",
            format!("cannot read your verifier {name}: {error}"),
        )
    })?;
    let submitter =
        Submitter { user: &caller.name, site: None, groups: &caller.groups, is_remote: false };
    let mut corrections = Vec::new();
    ScriptVerifier::new("your", &name, &source, &ScriptsConfig::default()).apply_script(
        submitter,
        spec,
        &mut corrections,
    )?;
    Ok(corrections)
}

/// Runs [`verify_with_client_script`] for a command that does not link Luau. Reads an encoded
/// `(Caller, JobSpec)` from `input`, and writes an encoded `Result<(JobSpec, Vec<String>),
/// RequestError>` with the job and the messages for the user.
pub fn serve_client_script(
    path: &Path,
    input: impl Read,
    mut output: impl Write,
) -> io::Result<()> {
    let mut request_bytes = Vec::new();
    input.take(MAX_FRAME_BYTES as u64).read_to_end(&mut request_bytes)?;
    let (caller, mut spec): (Caller, JobSpec) =
        codec::decode(&request_bytes).map_err(io::Error::other)?;
    let response: Result<(JobSpec, Vec<String>), RequestError> =
        match verify_with_client_script(path, &caller, &mut spec) {
            Ok(corrections) => {
                Ok((spec, corrections.into_iter().map(|correction| correction.message).collect()))
            }
            Err(rejection) => Err(rejection.error),
        };
    output.write_all(&codec::encode(&response))?;
    output.flush()
}
