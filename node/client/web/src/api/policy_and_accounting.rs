//! HTTP equivalents of `hansa config`, `audit`, `leases`, `verdicts` and `report`.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use hansa_api::{OperatorRequest, TimeRange};
use hansa_client::Client;
use hansa_model::TimestampMs;
use hansa_model::policy::PolicySource;
use hansa_reports::{SiteBalance, UsageGrouping, UsageSummary};
use hansa_views::{AccountLease, AuditEntry, MonthlyVerifierResultCount, PolicyChange, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{JsonResult, OperationResult, apply_operator_request, to_timestamp_ms};
use crate::SharedHttpBackend;
use crate::error::ApiError;
use crate::session::HttpSession;

pub(super) fn build_routes() -> OpenApiRouter<SharedHttpBackend> {
    (OpenApiRouter::new()
        .routes(routes!(get_policy, apply_policy))
        .routes(routes!(list_audit_entries))
        .routes(routes!(list_verifier_result_counts)))
    .routes(routes!(list_account_leases))
    .routes(routes!(release_account_lease))
    .routes(routes!(get_audit_policy))
    .routes(routes!(get_usage_report))
    .routes(routes!(get_balance_report))
    .routes(routes!(export_workload))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Policy)]
struct PolicyFiles {
    /// The content of the TOML policy file.
    text: String,
    /// The policy's scripts, keyed by the path that the policy file uses.
    #[serde(default)]
    scripts: BTreeMap<String, String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct DryRunParams {
    /// Return the result without applying the policy.
    dry_run: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct AuditParams {
    #[param(value_type = Option<String>, format = DateTime)]
    since: Option<Timestamp>,
}

/// Selects attempts by their end time.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct TimeRangeParams {
    #[param(value_type = Option<String>, format = DateTime)]
    since: Option<Timestamp>,
    #[param(value_type = Option<String>, format = DateTime)]
    until: Option<Timestamp>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct ReportParams {
    #[param(value_type = Option<String>, format = DateTime)]
    since: Option<Timestamp>,
    #[param(value_type = Option<String>, format = DateTime)]
    until: Option<Timestamp>,
    /// Respond with CSV instead of JSON.
    csv: Option<bool>,
}

impl From<TimeRangeParams> for TimeRange {
    fn from(params: TimeRangeParams) -> Self {
        Self {
            since: params.since.map_or(TimestampMs(0), to_timestamp_ms),
            until: params.until.map_or(TimestampMs::NEVER, to_timestamp_ms),
        }
    }
}

impl ReportParams {
    fn to_time_range(&self) -> TimeRange {
        TimeRangeParams { since: self.since, until: self.until }.into()
    }

    fn build_response<T: Serialize + Default>(self, rows: Vec<T>) -> Result<Response, ApiError> {
        if self.csv != Some(true) {
            return Ok(Json(rows).into_response());
        }
        let text = hansa_reports::format_csv(&rows).map_err(ApiError::new_internal_error)?;
        Ok(([(CONTENT_TYPE, "text/csv; charset=utf-8")], text).into_response())
    }
}

/// Get the current policy
#[utoipa::path(get, operation_id = "policy", path = "/policy", tag = "operators", responses((status = OK, body = PolicyFiles)))]
async fn get_policy(session: HttpSession) -> JsonResult<PolicyFiles> {
    let PolicySource { text, scripts } =
        session.run_with_client(|client| Ok(client.get_policy()?)).await?;
    Ok(Json(PolicyFiles { text, scripts }))
}

/// Apply a policy, and return the diff and the pending jobs that become unschedulable
#[utoipa::path(put, path = "/policy", tag = "operators", params(DryRunParams), responses((status = OK, body = PolicyChange)))]
async fn apply_policy(
    session: HttpSession,
    Query(params): Query<DryRunParams>,
    Json(PolicyFiles { text, scripts }): Json<PolicyFiles>,
) -> JsonResult<PolicyChange> {
    let (source, dry_run) = (PolicySource { text, scripts }, params.dry_run == Some(true));
    session
        .run_with_client(move |client| {
            Ok(Json(hansa_reports::apply_policy(client, &source, dry_run)?))
        })
        .await
}

/// List the audit log of operator actions
#[utoipa::path(get, operation_id = "audit", path = "/audit", tag = "operators", params(AuditParams), responses((status = OK, body = Vec<AuditEntry>)))]
async fn list_audit_entries(
    session: HttpSession,
    Query(AuditParams { since }): Query<AuditParams>,
) -> JsonResult<Vec<AuditEntry>> {
    session
        .fetch_list(move |client| {
            client.get_audit_log(since.map_or(TimestampMs(0), to_timestamp_ms))
        })
        .await
}

/// List the pool accounts that are leased or await their cleanup
#[utoipa::path(get, operation_id = "leases", path = "/leases", tag = "operators", responses((status = OK, body = Vec<AccountLease>)))]
async fn list_account_leases(session: HttpSession) -> JsonResult<Vec<AccountLease>> {
    session.fetch_list(Client::list_account_leases).await
}

/// End the lease of a pool account, and give up its undelivered output
#[utoipa::path(delete, operation_id = "release_lease", path = "/leases/{account}", tag = "operators", responses((status = OK, body = OperationResult)))]
async fn release_account_lease(
    session: HttpSession,
    Path(account): Path<String>,
) -> JsonResult<OperationResult> {
    apply_operator_request(session, OperatorRequest::ReleaseAccountLease(account.parse()?)).await
}

/// Get the policy that an audit log entry names by its digest
#[utoipa::path(get, path = "/audit/policies/{digest}", tag = "operators", responses((status = OK, body = PolicyFiles)))]
async fn get_audit_policy(
    session: HttpSession,
    Path(digest): Path<String>,
) -> JsonResult<PolicyFiles> {
    let PolicySource { text, scripts } =
        session.run_with_client(|client| Ok(client.get_audit_policy(digest)?)).await?;
    Ok(Json(PolicyFiles { text, scripts }))
}

/// Count the verifier's results by month and reason
#[utoipa::path(get, operation_id = "verdicts", path = "/verdicts", tag = "operators", responses((status = OK, body = Vec<MonthlyVerifierResultCount>)))]
async fn list_verifier_result_counts(
    session: HttpSession,
) -> JsonResult<Vec<MonthlyVerifierResultCount>> {
    session.fetch_list(Client::get_verifier_result_counts).await
}

/// Sum usage by user, project, queue or site. Users see only their own
#[utoipa::path(get, operation_id = "usage", path = "/usage/{by}", tag = "reports", params(("by" = inline(UsageGrouping), Path), ReportParams),
    responses((status = OK, content((Vec<UsageSummary> = "application/json"), (String = "text/csv")))))]
async fn get_usage_report(
    session: HttpSession,
    Path(by): Path<UsageGrouping>,
    Query(params): Query<ReportParams>,
) -> Result<Response, ApiError> {
    let time_range = params.to_time_range();
    let rows = session.run_with_client(move |client| Ok(client.get_usage(time_range)?)).await?;
    params.build_response(hansa_reports::aggregate_usage(&rows, by))
}

/// Sum the CPU hours exchanged with each other site
#[utoipa::path(get, operation_id = "balance", path = "/balance", tag = "reports", params(ReportParams),
    responses((status = OK, content((Vec<SiteBalance> = "application/json"), (String = "text/csv")))))]
async fn get_balance_report(
    session: HttpSession,
    Query(params): Query<ReportParams>,
) -> Result<Response, ApiError> {
    let time_range = params.to_time_range();
    params.build_response(
        session
            .run_with_client(move |client| {
                Ok(hansa_reports::get_site_balances(client, time_range)?)
            })
            .await?,
    )
}

/// List every attempt in the Standard Workload Format
#[utoipa::path(get, operation_id = "workload", path = "/workload", tag = "reports", params(TimeRangeParams), responses((status = OK, body = String)))]
async fn export_workload(
    session: HttpSession,
    Query(params): Query<TimeRangeParams>,
) -> Result<String, ApiError> {
    session.run_with_client(|client| Ok(hansa_reports::export_swf(client, params.into())?)).await
}
