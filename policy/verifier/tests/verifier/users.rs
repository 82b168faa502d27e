//! Tests of roles, remote user mapping and shared filesystem access.

use hansa_model::policy::{Policy, TemplateOptions, render_template};
use hansa_model::{Caller, FileAccess, FileSpec, Role};

use crate::{parse_caller, parse_user_id};

fn parse_policy(text: &str) -> Policy {
    Policy::parse(&text.into()).unwrap()
}

fn get_mapped_account(policy: &Policy, remote_user: &str) -> Option<String> {
    policy.map_remote_user(&parse_user_id(remote_user)).map(|account| account.to_string())
}

#[test]
fn role_is_determined_by_account_group_and_principal() {
    let policy = parse_policy(
        "[users]
        operators = ['olga', 'principal:kim/admin@A.ORG']
        monitors = ['group:helpdesk']
        allow = ['group:staff', 'principal:*@A.ORG', '!mallory']",
    );
    for (caller_text, principal, role) in [
        ("root", None, Some(Role::Operator)),
        ("root", Some("root@A.ORG"), Some(Role::User)),
        ("olga", None, Some(Role::Operator)),
        ("kim", Some("kim/admin@A.ORG"), Some(Role::Operator)),
        ("kim", Some("kim@A.ORG"), Some(Role::User)),
        ("kim", Some("kim/admin@B.ORG"), None),
        ("hal users helpdesk", None, Some(Role::Monitor)),
        ("alice staff", None, Some(Role::User)),
        ("mallory staff", None, None),
        ("bob", None, None),
    ] {
        let caller = Caller { principal: principal.map(Into::into), ..parse_caller(caller_text) };
        assert_eq!(policy.get_role(&caller), role, "{caller_text} {principal:?}");
    }
}

#[test]
fn first_matching_rule_maps_remote_user_except_to_system_account() {
    let policy = parse_policy(
        "[users]
        map = [
            { from = 'eva@a', to = 'evka' },
            { from = ['*@a', '!bob@a'], to = '{name}' },
            { from = '*@b', to = 'r{name}' },
        ]",
    );
    assert_eq!(get_mapped_account(&policy, "eva@a").unwrap(), "evka");
    assert_eq!(get_mapped_account(&policy, "jan@a").unwrap(), "jan");
    assert_eq!(get_mapped_account(&policy, "jan@b").unwrap(), "rjan");
    for remote_user in
        ["bob@a", "jan@c", "root@a", "Root@a", "oot@b", "0@a", "daemon@a", "_apt@a", "hansa@a"]
    {
        assert_eq!(get_mapped_account(&policy, remote_user), None, "{remote_user}");
    }
}

#[test]
fn single_user_site_allows_only_its_account_including_root() {
    for (owner, other) in [("root", "alice"), ("alice", "root")] {
        let policy = parse_policy(&render_template(&TemplateOptions {
            operator: owner.parse().unwrap(),
            single_user: true,
            filesystems: vec![("a b".into(), "/\"quoted\"".into())],
            mapped_peers: vec!["peer".parse().unwrap()],
        }));
        assert_eq!(policy.get_role(&parse_caller(owner)), Some(Role::Operator));
        assert_eq!(policy.get_role(&parse_caller(other)), None);
        assert_eq!(get_mapped_account(&policy, &format!("{owner}@peer")).unwrap(), owner);
        assert_eq!(get_mapped_account(&policy, &format!("{other}@peer")), None);
        assert_eq!(policy.filesystems["a b"], "/\"quoted\"");
    }
}

#[test]
fn job_can_run_only_at_sites_sharing_all_its_paths() {
    let origin =
        parse_policy("[filesystems]\nhome = '/home/'\nfast = '/home/fast'\ndata = '/data'");
    let peer = parse_policy("[filesystems]\nhome = '//home'\ndata = '/mnt/data'");
    for (submit_dir, stdout, unshared, runs_at_peer) in [
        ("/home/a", "/dev/null", None, true),
        ("/home", "/data/../home/a/out", None, true),
        ("/home/fast/a", "/dev/null", None, false),
        ("/home/a", "/data/out", None, false),
        ("/homely", "/dev/null", Some("/homely"), false),
        ("/home/a", "/home/a/../../tmp/out", Some("/home/a/../../tmp/out"), false),
    ] {
        let files = FileSpec {
            submit_dir: submit_dir.into(),
            stdout: Some(stdout.into()),
            ..FileSpec::default()
        };
        assert_eq!(origin.find_unshared_path(&files).map(|path| path.as_str()), unshared);
        assert_eq!(origin.get_file_access(&files) == FileAccess::OriginOnly, unshared.is_some());
        assert_eq!(
            peer.check_file_access(&origin.get_file_access(&files)).is_ok(),
            runs_at_peer,
            "{files:?}"
        );
        let portable = FileSpec { sandbox: true, ..files };
        assert_eq!(
            (origin.get_file_access(&portable), origin.find_unshared_path(&portable)),
            (FileAccess::Any, None)
        );
    }
}

#[test]
fn pool_account_is_neither_mapped_by_name_nor_granted_role() {
    let policy = parse_policy(
        "[users]
        operators = ['group:grid']
        monitors = ['*']
        map = [{ from = '*@far', pool = ['grid[08-10]'] }, { from = '*@*', to = '{name}' }]",
    );
    let pool = policy.find_account_pool(&parse_user_id("ann@far")).unwrap();
    let accounts = Vec::from_iter(pool.accounts().iter().map(ToString::to_string));
    assert_eq!(accounts, ["grid08", "grid09", "grid10"]);
    assert_eq!(get_mapped_account(&policy, "grid07@near").as_deref(), Some("grid07"));
    assert_eq!(get_mapped_account(&policy, "grid08@near"), None);
    let caller = Caller { groups: vec!["grid".parse().unwrap()], ..parse_caller("grid08") };
    assert_eq!(policy.get_role(&caller), Some(Role::User));
}
