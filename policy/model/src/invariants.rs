//! Invariants of the dispatch protocol, named at the code that enforces them.
//!
//! The main check of each invariant is guarded by [`Invariant::is_enforced`], which is the constant
//! `true` except in the simulator's tests. Those disable one invariant at a time, to verify that
//! their checkers detect the violation.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// Every message is resent from durable state until it is acknowledged.
    Resend,
    /// A grant is valid only while its claim is open.
    OpenClaim,
    /// The origin grants only a job whose current request equals the claimed one.
    SameRequest,
    /// Delete, rerun and hold requests for a granted job are applied when its attempt ends.
    DurableFlags,
    /// Once a launch is logged, only the agent's report or fencing ends the attempt.
    AgentConfirmsExit,
    /// The agent fsyncs a start intent before it forks, and rejects launches whose exit is already
    /// acknowledged.
    StartIntent,
    /// The origin waits for the expiry of every lease that it may have renewed.
    Lease,
    /// Declaring an attempt lost (`hansa node lost`, `hansa peer lost`) ends a job that is not
    /// rerunnable.
    LostAttemptEndsJob,
    /// Ids carry the epoch.
    Epochs,
    /// A restored origin grants no restored job until every peer has reported.
    RestoredOrigin,
    /// A restored executor never reports a grant of an earlier epoch as not started.
    RestoredExecutor,
    /// A job is offered only to sites whose format version can express it.
    PeerVersion,
    /// A job that stages files has a private directory at every site, unless it opts out.
    PrivateDirectory,
    /// Results replace files only once the origin has logged that their attempt will not be retried.
    CommitBeforeStageOut,
    /// An attempt that is lost, retried or deleted replaces no file that changed since it started.
    PreserveChangedFiles,
    /// A job is held only after it has failed to launch on other nodes too, if there are any.
    RetryOnOtherNode,
    /// A site exchanges the jobs of a queue only with the peers that it shares the queue with.
    QueueConsent,
    /// A job is offered only to the sites that its owner allows.
    SiteSelection,
    /// An exclusive remote job counts its entire nodes toward the lending limits.
    LendingLimit,
}

impl Invariant {
    #[cfg(not(feature = "fault-injection"))]
    pub const fn is_enforced(self) -> bool {
        true
    }
}

#[cfg(feature = "fault-injection")]
mod fault_injection {
    use std::cell::Cell;

    use super::Invariant;

    thread_local!(static DISABLED_INVARIANT: Cell<Option<Invariant>> = const { Cell::new(None) });

    impl Invariant {
        pub fn is_enforced(self) -> bool {
            DISABLED_INVARIANT.get() != Some(self)
        }

        /// Runs `test` on the current thread with this invariant disabled.
        pub fn run_with_invariant_disabled<T>(self, test: impl FnOnce() -> T) -> T {
            DISABLED_INVARIANT.set(Some(self));
            let result = test();
            DISABLED_INVARIANT.set(None);
            result
        }
    }
}
