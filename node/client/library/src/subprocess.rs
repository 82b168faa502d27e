//! Work delegated to a `hansa` subprocess, so that the PBS commands stay small and start quickly.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::{env, thread};

use hansa_model::{Caller, JobSpec, RequestError, codec};
use nix::unistd::{self, Group};

use crate::{Client, ClientError, Endpoint};

/// Environment variable with the `host:port` of a site's replicas, for Kerberos access.
pub(crate) const SERVER_VARIABLE: &str = "HANSA_SERVER";
/// Environment variable with the path of the user's client-side verifier script.
pub(crate) const VERIFIER_VARIABLE: &str = "HANSA_VERIFIER";

/// Returns a command for the `hansa` binary in this executable's directory, or else in `PATH`.
fn build_hansa_command() -> Command {
    let sibling_path = env::current_exe().map(|executable| executable.with_file_name("hansa")).ok();
    Command::new(sibling_path.filter(|path| path.is_file()).unwrap_or("hansa".into()))
}

/// A site on another host. `hansa connect` authenticates and relays the connection.
pub(crate) struct KerberosEndpoint(pub String);

impl Endpoint for KerberosEndpoint {
    fn connect(&self) -> io::Result<UnixStream> {
        let (client_end, relay_end) = UnixStream::pair()?;
        let mut relay = build_hansa_command();
        relay.arg("connect").stdin(OwnedFd::from(relay_end)).stdout(Stdio::null());
        let mut relay = relay.spawn()?;
        thread::spawn(move || relay.wait());
        Ok(client_end)
    }

    fn get_name(&self) -> String {
        self.0.clone()
    }
}

impl Client {
    /// Runs the user's client-side verifier, if set, which may modify or reject `spec`. Returns its
    /// notes.
    pub(crate) fn apply_client_verifier(
        &mut self,
        spec: &mut JobSpec,
    ) -> Result<Vec<String>, ClientError> {
        let Some(script) = self.verifier.clone() else {
            return Ok(Vec::new());
        };
        let ids = [unistd::getegid()].into_iter().chain(unistd::getgroups().unwrap_or_default());
        let groups = ids.filter_map(|id| Group::from_gid(id).ok()??.name.parse().ok()).collect();
        let caller = Caller::new(self.get_server_info()?.caller, groups);
        let result = run_verifier_subprocess(&script, &caller, spec)
            .map_err(ClientError::with_io_context(VERIFIER_VARIABLE))?;
        let notes;
        (*spec, notes) = result?;
        Ok(notes)
    }
}

type ClientVerifierResult = Result<(JobSpec, Vec<String>), RequestError>;

fn run_verifier_subprocess(
    script: &OsStr,
    caller: &Caller,
    spec: &JobSpec,
) -> io::Result<ClientVerifierResult> {
    let mut verifier = build_hansa_command();
    verifier.arg("own-verifier").arg(script).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut verifier = verifier.spawn()?;
    if let Some(mut input) = verifier.stdin.take() {
        input.write_all(&codec::encode(&(caller, spec)))?;
    }
    codec::decode(&verifier.wait_with_output()?.stdout).map_err(io::Error::other)
}
