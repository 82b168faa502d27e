//! Decides whether a job may act for its owner from the peer that runs it.
//!
//! A peer that can write the owner's files can already make the owner run code here. Any peer can
//! declare a filesystem, so it must also prove the access by creating a file.

use hansa_model::{Caller, Digest, Filesystem, Intermediary, SiteName, UserName};

use crate::context::LeaderContext;
use crate::federation::Federation;
use crate::state::Attempt;

pub(crate) enum SubmitRight {
    Granted,
    Denied,
    NeedsProof(FileChallenge),
}

/// A file that only a site with write access to a job's submit directory can create.
pub(crate) struct FileChallenge {
    pub path: String,
    executor: SiteName,
    claim: (UserName, Filesystem),
}

impl FileChallenge {
    pub fn record_proof(self, context: &mut LeaderContext<'_>) {
        context.peer_sessions.get_session_mut(&self.executor).proven_files.insert(self.claim);
    }
}

/// Returns the attempt from inside which a peer relays the command of `caller`.
pub(crate) fn find_calling_attempt<'a>(
    context: &'a LeaderContext<'_>,
    caller: &Caller,
) -> Option<&'a Attempt> {
    let Some(Intermediary::Executor { site, attempt }) = &caller.source.intermediary else {
        return None;
    };
    context.state.find_current_attempt(attempt, site)
}

pub(crate) fn get_submit_right(
    context: &LeaderContext<'_>,
    federation: &Federation,
    caller: &Caller,
) -> SubmitRight {
    let Some(attempt) = find_calling_attempt(context, caller) else { return SubmitRight::Denied };
    let (policy, executor) = (context.get_policy(), &attempt.executor);
    if let Some(may_submit) = policy.get_peer_term(executor, |terms| terms.may_submit) {
        return if may_submit { SubmitRight::Granted } else { SubmitRight::Denied };
    }
    let directory = &attempt.spec.files.submit_dir;
    let is_declared = |filesystem: &Filesystem| {
        federation
            .get_site_record(executor)
            .is_some_and(|record| record.filesystems.contains(filesystem))
    };
    let Some(filesystem) = policy.find_filesystem(directory).filter(is_declared) else {
        return SubmitRight::Denied;
    };
    let claim = (attempt.class.owner.name.clone(), filesystem);
    if context.peer_sessions.has_proven_files(executor, &claim) {
        return SubmitRight::Granted;
    }
    // The name depends on the time of the election, so that a proof cannot be prepared in advance.
    let name = Digest::from_value(&(&attempt.id, context.elected_at.monotonic));
    let path = format!("{directory}/.hansa-proof-{name}");
    SubmitRight::NeedsProof(FileChallenge { path, executor: executor.clone(), claim })
}
