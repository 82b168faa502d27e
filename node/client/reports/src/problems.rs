//! Converts the isolated failures that a site reports into diagnostics with advice.

use hansa_api::{IsolatedFailure, IsolatedFailureKind};

use crate::diagnostics::{Diagnostic, DiagnosticKind, Severity, build_diagnostic};

pub(crate) fn diagnose_site_problem(
    IsolatedFailure { kind, subject, summary }: &IsolatedFailure,
) -> Diagnostic {
    let (severity, kind, advice) = match kind {
        IsolatedFailureKind::SuspectNode => (
            Severity::Warning,
            DiagnosticKind::SuspectNode,
            format!(
                "It is tried again by itself. Once it is repaired: hansa node resume {subject}"
            ),
        ),
        IsolatedFailureKind::FailingJob => (
            Severity::Warning,
            DiagnosticKind::FailingJob,
            format!("For the cause: hansa why {subject}. Once that is removed, qrls tries again."),
        ),
        IsolatedFailureKind::NoFileAgent => (
            Severity::Error,
            DiagnosticKind::NoFileAgent,
            format!("Start the agent on {subject}. The jobs then start by themselves."),
        ),
        IsolatedFailureKind::UndeliveredBacklog => (
            Severity::Warning,
            DiagnosticKind::UndeliveredBacklog,
            format!("If it lasts, ask the operator of {subject} to check its submit hosts."),
        ),
    };
    build_diagnostic(severity, kind, subject, summary.clone(), &advice)
}
