//! Applies a policy and computes its difference from the previous one.

use std::collections::BTreeSet;
use std::time::Duration;

use hansa_api::{OperatorRequest, Response};
use hansa_client::{Client, ClientError};
use hansa_model::policy::PolicySource;
use hansa_views::{PolicyChange, UnschedulableJob};
use similar::TextDiff;

/// Timeout for computing a diff. After the timeout the diff is still correct, but may not be
/// minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

pub fn apply_policy(
    client: &mut Client,
    source: &PolicySource,
    dry_run: bool,
) -> Result<PolicyChange, ClientError> {
    let request = OperatorRequest::ApplyPolicy { source: source.clone(), dry_run };
    let Response::PolicyApplyResult(result) = client.send_operator_request(request)? else {
        return Err(ClientError::UnexpectedResponse);
    };
    Ok(PolicyChange {
        applied: !dry_run,
        difference: compute_diff(&result.previous, source),
        stranded: result.unschedulable_jobs.into_iter().map(UnschedulableJob::from).collect(),
    })
}

/// Returns a unified diff of the policy file and of each script.
fn compute_diff(old: &PolicySource, new: &PolicySource) -> String {
    let paths: BTreeSet<_> = old.scripts.keys().chain(new.scripts.keys()).collect();
    let scripts = paths
        .into_iter()
        .map(|path| (path.as_str(), [old, new].map(|source| source.scripts.get(path))));
    let files = [("policy", [Some(&old.text), Some(&new.text)])].into_iter().chain(scripts);
    let diff_file = |(name, texts): (&str, [Option<&String>; 2])| {
        let [old, new] = texts.map(|text| normalize_text(text.map_or("", String::as_str)));
        let changes = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
        changes.unified_diff().header(&format!("{name} (before)"), name).to_string()
    };
    files.map(diff_file).collect()
}

/// Normalizes line endings and removes a byte-order mark, so that neither appears in the diff.
fn normalize_text(text: &str) -> String {
    text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn diff_includes_scripts_and_ignores_line_endings() {
        let mut new = PolicySource::from("\u{feff}a\r\nb");
        assert_eq!(compute_diff(&"a\nb\n".into(), &new), "");
        new.scripts.insert("order.luau".into(), "return {}".into());
        let expected = "--- order.luau (before)\n+++ order.luau\n@@ -0,0 +1 @@\n+return {}\n";
        assert_eq!(compute_diff(&"a\nb\n".into(), &new), expected);
    }
}
