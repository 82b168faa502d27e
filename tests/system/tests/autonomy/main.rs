//! Two multi-user sites with real accounts, each host in its own network namespace: a peer gets
//! what it was granted, and nothing more.

mod accounts;
mod audit;
mod consent;
mod dependencies;
mod in_job;
mod keys;
mod lending;
mod node_scope;

use hansa_system_tests::{Account, Deployment, Site, SiteConfig};
use hansa_tests::TestCommand;

/// The policy that each site's own text is appended to.
const BASE_POLICY: &str = r#"
    default_queue = "grid"
    queues.grid.kind = "global"
    queues.local.kind = "local"
"#;

/// Two paired sites without shared files, and two users who have an account at both.
struct SitePair {
    /// Has one node with 1 CPU, so that larger jobs run at `lender`.
    origin: Site,
    /// Has two nodes with 4 CPUs each. Every node of both sites has 2 GPUs.
    lender: Site,
    alice: Account,
    bob: Account,
    deployment: Deployment,
}

/// Returns `BASE_POLICY` followed by `additions`. Remote users are mapped by name unless
/// `additions` has its own mapping rules.
fn build_policy(additions: &str) -> String {
    let by_name = r#"users.map = [{ from = ["*@*"], to = "{name}" }]"#;
    let mapping = if additions.contains("users.map") { "" } else { by_name };
    format!("{BASE_POLICY}\n{mapping}\n{additions}")
}

impl SitePair {
    fn start(origin_policy: &str, lender_policy: &str) -> Self {
        let mut deployment = Deployment::default();
        let mut add_site = |name, node_cpus, additions| {
            let policy = build_policy(additions);
            deployment.add_site(&SiteConfig {
                policy,
                node_gpu_count: 2,
                ..SiteConfig::new(name, node_cpus)
            })
        };
        let origin = add_site("origin", &[1], origin_policy);
        let lender = add_site("lender", &[4, 4], lender_policy);
        lender.pair_with(&origin);
        Self { origin, lender, alice: Account::new("alice"), bob: Account::new("bob"), deployment }
    }
}

/// Runs `script` as `account` at `site` with `options`, and returns its standard output and error.
fn run_job(site: &Site, account: &Account, options: &[&str], script: &str) -> String {
    let options = [&["-j", "oe"], options].concat();
    let id = site.build_qsub_command_as(account, &options, script).expect_success();
    wait_for_job_output(site, id.trim())
}

fn wait_for_job_output(site: &Site, id: &str) -> String {
    site.build_hansa_command(&["wait", id]).capture_output();
    site.build_hansa_command(&["logs", id]).expect_success()
}

/// Builds a request to `path` of the HTTP API. It prints the body, a space and the status code.
fn build_curl_command(site: &Site, token: &str, path: &str) -> TestCommand {
    let header = format!("Authorization: Bearer {}", token.trim());
    let url = format!("http://127.0.0.1:7400/api/v1/{path}");
    site.servers[0].host.build_command(&["curl", "-s", "-w", " %{http_code}", "-H", &header, &url])
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}
