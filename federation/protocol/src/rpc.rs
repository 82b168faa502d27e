//! RPCs that a site sends to a peer on behalf of a waiting user. They are not retried and may time
//! out.

use std::sync::Arc;

use hansa_model::codec::NewVariant;
use hansa_model::{
    AttemptId, DurationMs, EquivalenceClass, JobId, JobStatus, RequestError, UserName,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerRequest {
    /// To an executor: requests the reason why this class has not started there.
    Explain(Arc<EquivalenceClass>),
    /// To an executor: sets the attempt's cumulative walltime extension to `total`.
    Extend { attempt: AttemptId, total: DurationMs },
    /// To an origin: requests job statuses, limited to the queues shared with the requester.
    LookUp(Vec<JobId>),
    /// Like `LookUp`, for the named user of the requester. Jobs of the account to which the origin
    /// maps that user are not redacted.
    LookUpAsUser(#[serde(with = "NewVariant::<2>")] UserName, Vec<JobId>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerResponse {
    Explained {
        reason: String,
        starts_in: Option<DurationMs>,
    },
    Extended(Result<(), String>),
    /// Results in request order.
    Found(Vec<Result<JobStatus, RequestError>>),
}
