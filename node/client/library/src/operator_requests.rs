//! Typed methods for operator requests and for the requests used by dashboards, reports and tokens.

use std::io::Write;

use hansa_api::{
    AccountLeaseView, AttemptRow, AuditEntry, CaView, CertificateView, ChangeCursor, JobChanges,
    JoinRole, JoinTokenView, LoadSample, OperatorRequest, PendingClassView, PlannedStart,
    ReplicaView, Request, Response, ServerRequest, TimeRange, TokenRequest, TokenView,
    TransferView, UsageRow, UserRequest, VerifierResultCount,
};
use hansa_model::policy::PolicySource;
use hansa_model::{
    Digest, DurationMs, JobId, QueueSet, ReplicaId, SiteName, TimestampMs, TokenNumber, frame,
};
use serde_bytes::ByteBuf;

use crate::{Client, ClientError, generate_idempotency_key};

/// Sends a request and extracts the value of the expected response variant.
macro_rules! request_variant {
    ($client:expr, $request:expr, $variant:ident) => {
        match $client.send_request($request)? {
            Response::$variant(value) => Ok(value),
            _ => Err(ClientError::UnexpectedResponse),
        }
    };
}

impl Client {
    pub fn create_join_token(
        &mut self,
        role: JoinRole,
        valid_for: DurationMs,
    ) -> Result<String, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::Invite { role, valid_for }), Token)
    }

    pub fn list_join_tokens(&mut self) -> Result<Vec<JoinTokenView>, ClientError> {
        request_variant!(self, Request::Operator(OperatorRequest::JoinTokens(())), JoinTokens)
    }

    /// Accepts `invitation` for `queues`, or for every offered queue if that is `None`. Returns the
    /// peer and the accepted queues, which a server with format version 1 does not report.
    pub fn join_peer(
        &mut self,
        invitation: String,
        trust_endorsed: bool,
        queues: Option<QueueSet>,
    ) -> Result<(SiteName, Option<QueueSet>), ClientError> {
        let request = ServerRequest::JoinPeer { invitation, trust_endorsed, queues };
        match self.send_request(Request::Server(request))? {
            Response::Paired(site, queues) => Ok((site, queues)),
            _ => Err(ClientError::UnexpectedResponse),
        }
    }

    pub fn remove_replica(&mut self, id: ReplicaId) -> Result<(), ClientError> {
        self.send_request(Request::Server(ServerRequest::RemoveReplica(id))).map(drop)
    }

    pub fn get_policy(&mut self) -> Result<PolicySource, ClientError> {
        request_variant!(self, Request::Operator(OperatorRequest::Policy), Policy)
    }

    pub fn list_account_leases(&mut self) -> Result<Vec<AccountLeaseView>, ClientError> {
        request_variant!(self, Request::Operator(OperatorRequest::AccountLeases(())), AccountLeases)
    }

    pub fn get_audit_log(&mut self, since: TimestampMs) -> Result<Vec<AuditEntry>, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::AuditLog { since }), Audit)
    }

    /// Returns the policy in the audit log whose digest starts with `prefix`.
    pub fn get_audit_policy(&mut self, prefix: String) -> Result<PolicySource, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::AuditPolicy(prefix)), Policy)
    }

    pub fn get_ca_status(&mut self) -> Result<CaView, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::CaStatus(())), Ca)
    }

    /// Replaces the site's CA. Returns once the rotation is durable; members follow afterwards.
    pub fn rotate_ca(&mut self) -> Result<(), ClientError> {
        let replaced = self.get_ca_status()?.fingerprint;
        self.send_request(Request::Server(ServerRequest::RotateCa(replaced))).map(drop)
    }

    pub fn get_verifier_result_counts(&mut self) -> Result<Vec<VerifierResultCount>, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::VerifierResults), VerifierResults)
    }

    /// Sends an operator request and returns the jobs that it affects.
    pub fn apply_operator_change(
        &mut self,
        request: OperatorRequest,
    ) -> Result<Vec<JobId>, ClientError> {
        Ok(if let Response::AffectedJobs(jobs) = self.send_operator_request(request)? {
            jobs
        } else {
            Vec::new()
        })
    }
}

/// How a bearer token for the HTTP API is issued.
#[derive(Clone, Copy)]
pub enum ApiTokenKind {
    Ordinary,
    /// For a sign-in link. It can only be exchanged for another token, once.
    OneTime,
    InExchangeFor(Digest),
}

/// Returns the digest by which a site identifies a token's secret.
pub fn compute_token_digest(secret: &str) -> Digest {
    Digest::from_content(secret.as_bytes())
}

impl Client {
    pub fn list_pending_classes(&mut self) -> Result<Vec<PendingClassView>, ClientError> {
        request_variant!(self, Request::User(UserRequest::Backlog), Backlog)
    }

    pub fn get_job_changes(
        &mut self,
        cursor: Option<ChangeCursor>,
    ) -> Result<JobChanges, ClientError> {
        request_variant!(self, Request::User(UserRequest::Changes { from: cursor }), Changes)
    }

    pub fn list_planned_starts(&mut self) -> Result<Vec<PlannedStart>, ClientError> {
        request_variant!(self, Request::User(UserRequest::Plan), Plan)
    }

    pub fn list_load_samples(&mut self) -> Result<Vec<LoadSample>, ClientError> {
        request_variant!(self, Request::User(UserRequest::Load), Load)
    }

    pub fn list_transfers(&mut self) -> Result<Vec<TransferView>, ClientError> {
        request_variant!(self, Request::User(UserRequest::Transfers), Transfers)
    }

    pub fn list_replicas(&mut self) -> Result<Vec<ReplicaView>, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::Replicas), Replicas)
    }

    pub fn list_certificates(&mut self) -> Result<Vec<CertificateView>, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::Certificates), Certificates)
    }

    /// Returns the URL of the dashboard and the HTTP API.
    pub fn get_web_url(&mut self) -> Result<String, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::Url), Url)
    }

    pub fn get_usage(&mut self, time_range: TimeRange) -> Result<Vec<UsageRow>, ClientError> {
        request_variant!(self, Request::Server(ServerRequest::Usage(time_range)), Usage)
    }

    /// Returns the attempts in `time_range`, ordered by end time.
    pub fn list_attempts(&mut self, time_range: TimeRange) -> Result<Vec<AttemptRow>, ClientError> {
        let mut rows: Vec<AttemptRow> = Vec::new();
        loop {
            let after = rows.last().map_or(0, |row| row.position);
            let page = request_variant!(
                self,
                Request::Server(ServerRequest::Attempts { time_range, after }),
                Attempts
            )?;
            if page.is_empty() {
                return Ok(rows);
            }
            rows.extend(page);
        }
    }

    /// Issues a token and returns its secret. The site receives only the digest.
    pub fn issue_token(
        &mut self,
        kind: ApiTokenKind,
        label: &str,
        valid_for: DurationMs,
    ) -> Result<(String, TokenView), ClientError> {
        let secret = format!(
            "hansa_{:032x}{:032x}",
            generate_idempotency_key()?,
            generate_idempotency_key()?
        );
        let request = TokenRequest {
            secret_digest: compute_token_digest(&secret),
            label: label.into(),
            valid_for,
            is_one_time: matches!(kind, ApiTokenKind::OneTime),
            replaces: if let ApiTokenKind::InExchangeFor(digest) = kind {
                Some(digest)
            } else {
                None
            },
        };
        let token =
            request_variant!(self, Request::User(UserRequest::IssueToken(request)), Tokens)?.pop();
        Ok((secret, token.ok_or(ClientError::UnexpectedResponse)?))
    }

    pub fn list_tokens(&mut self) -> Result<Vec<TokenView>, ClientError> {
        request_variant!(self, Request::User(UserRequest::Tokens), Tokens)
    }

    pub fn revoke_token(&mut self, id: TokenNumber) -> Result<(), ClientError> {
        self.send_request(Request::User(UserRequest::RevokeToken(id))).map(drop)
    }

    /// Writes a backup of the site to `writer` and returns its size in bytes.
    pub fn write_backup(&mut self, writer: &mut impl Write) -> Result<u64, ClientError> {
        let mut stream = self.open_stream(Request::Server(ServerRequest::Backup))?;
        let mut size = 0;
        loop {
            let chunk = frame::read_frame::<ByteBuf>(&mut stream).map_err(std::io::Error::other);
            let chunk =
                chunk.map_err(ClientError::with_io_context("the backup stream was interrupted"))?;
            writer
                .write_all(&chunk)
                .and_then(|()| writer.flush())
                .map_err(ClientError::with_io_context("cannot write the backup"))?;
            if chunk.is_empty() {
                return Ok(size);
            }
            size += chunk.len() as u64;
        }
    }
}
