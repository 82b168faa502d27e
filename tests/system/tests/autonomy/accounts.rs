//! Pool accounts, and accounts that are locked or have expired.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use hansa_system_tests::{Account, Site, create_public_directory};
use hansa_tests::json::{AccountLease, AuditEntry, Job, JobState, Node, NodeState};
use hansa_tests::{TestCommand, is_alive, wait_for_value, wait_until};

use crate::{SitePair, assert_contains, build_curl_command};

/// The `qsub` options of a job that only the lender can run.
const REMOTE_JOB: [&str; 4] = ["-l", "ncpus=2", "-W", "sandbox=PRIVATE"];
const PASSWORD_HASH: &str = "$6$salt$hash";

pub fn submit_job(site: &Site, owner: &Account, options: &[&str], script: &str) -> String {
    site.build_qsub_command_as(owner, options, script).expect_success().trim().into()
}

pub fn wait_for_job(site: &Site, id: &str, predicate: impl Fn(&Job) -> bool) -> Job {
    wait_for_value(&format!("job {id} is in the expected state"), || {
        Some(site.get_job(id)).filter(&predicate)
    })
}

/// Waits until job `id` has succeeded, and returns its output.
pub fn read_job_output(site: &Site, id: &str) -> String {
    let job = wait_for_job(site, id, |job| job.state == JobState::Finished);
    assert_eq!(job.exit_status, Some(0), "{job:#?}");
    fs::read_to_string(&job.stdout).unwrap()
}

pub fn wait_for_pending_reason(site: &Site, id: &str, expected_text: &str) {
    wait_until(&format!("hansa why {id} shows {expected_text:?}"), || {
        site.build_hansa_command(&["why", id]).expect_success().contains(expected_text)
    });
}

fn modify_account(account: &Account, options: &[&str]) {
    TestCommand::new("usermod").args(options).arg(&account.name).expect_success();
}

fn list_leases(site: &Site) -> Vec<AccountLease> {
    wait_for_value("the site responds", || site.list_items(&["leases"]))
}

fn count_ipc_objects(account: &Account) -> usize {
    let table = TestCommand::new("ipcs").arg("--creator").expect_success();
    // `ipcs` truncates names to 10 characters.
    let name: String = account.name.chars().take(10).collect();
    table.lines().filter(|line| line.contains(&name)).count()
}

#[test]
#[ignore = "needs tests/system/run"]
fn pool_account_serves_one_user_at_a_time_and_is_cleaned_before_reuse() {
    let pool_account = Account::with_unused_uid("pool");
    let name = &pool_account.name;
    let pair =
        SitePair::start("", &format!("users.map = [{{ from = '*@origin', pool = ['{name}'] }}]"));
    let SitePair { origin, lender, alice, bob, .. } = &pair;

    // The pool account can write `shared`, and could delete the file of `bob` that is in it.
    let shared_directory = create_public_directory();
    let shared = shared_directory.path();
    fs::set_permissions(shared, fs::Permissions::from_mode(0o777)).unwrap();
    let foreign_file = shared.join("foreign");
    fs::write(&foreign_file, "").unwrap();
    std::os::unix::fs::chown(&foreign_file, Some(bob.uid), None).unwrap();
    let (barrier, shared) = (shared.join("barrier"), shared.display());
    let files = [
        format!("/tmp/{name}"),
        format!("/var/tmp/{name}"),
        format!("/dev/shm/{name}"),
        format!("{shared}/nested"),
        format!("{}/.profile", pool_account.home.display()),
    ];
    let script = format!(
        "set -e; id -un; pwd; qstat $PBS_JOBID > /dev/null
        for file in {} retained; do echo secret > $file; done
        mkdir -p ~/unreadable/inside; chmod 0 ~/unreadable; ln -s {shared} ~/link
        (ipcmk -M 4096; ipcmk -Q; ipcmk -S 1) > /dev/null
        until test -e {shared}/barrier; do sleep 0.05; done",
        files.join(" ")
    );
    let first = submit_job(origin, alice, &REMOTE_JOB, &script);
    wait_until("the job has created its IPC objects", || count_ipc_objects(&pool_account) == 3);
    // A process outside the job, as cron would start it.
    let prefix = pool_account.build_command_prefix();
    let command = TestCommand::new("env").args(&prefix).args(&["sleep", "600"]);
    let mut stray_process = command.into_command().spawn().unwrap();

    let second = submit_job(origin, bob, &REMOTE_JOB, "id -un; ls -A ~");
    wait_for_pending_reason(origin, &second, "waits for a pool account: all 1 are leased");
    lender.servers[0].kill_process();
    lender.servers[0].start_process();
    let lease = list_leases(lender).remove(0);
    assert_eq!((&lease.account, lease.user), (name, Some(format!("{}@origin", alice.name))));
    let token = lender.build_hansa_command(&["web", "token"]).expect_success();
    let fetch_leases = || {
        let output = build_curl_command(lender, &token, "leases").expect_success();
        let body = output.strip_suffix(" 200").unwrap_or_else(|| panic!("{output}"));
        serde_json::from_str::<Vec<AccountLease>>(body).unwrap()
    };
    let release_lease = |token| {
        let command = build_curl_command(lender, token, &format!("leases/{name}"));
        command.args(&["-X", "DELETE"]).expect_success()
    };
    let user_token = lender.build_hansa_command_as(bob, &["web", "token"]).expect_success();
    assert_contains(&release_lease(&user_token), " 403");
    let lease = fetch_leases().remove(0);
    assert_eq!((&lease.account, lease.released), (name, false));
    // The running job keeps the account until it ends.
    assert_contains(&release_lease(&token), " 200");
    assert!(fetch_leases().remove(0).released);
    let output = lender.build_hansa_command_as(bob, &["leases"]).capture_output();
    assert_contains(&output.stderr, "is not an operator");
    assert!(is_alive(stray_process.id()) && files.iter().all(|file| fs::exists(file).unwrap()));

    fs::write(barrier, "").unwrap();
    let output = read_job_output(origin, &first);
    let [account, sandbox] = output.lines().collect::<Vec<_>>()[..] else { panic!("{output}") };
    assert_eq!(account, name);
    assert_eq!(read_job_output(origin, &second), format!("{name}\n"));
    for path in files.iter().map(String::as_str).chain([sandbox]) {
        assert!(!fs::exists(path).unwrap(), "{path} was not removed");
    }
    assert_eq!(count_ipc_objects(&pool_account), 0);
    assert!(stray_process.try_wait().unwrap().is_some());
    assert_eq!(fs::metadata(&foreign_file).unwrap().uid(), bob.uid);

    wait_until("the last lease has ended", || list_leases(lender).is_empty());
    let entries = lender.list_items::<AuditEntry>(&["audit"]).unwrap();
    let actions =
        entries.into_iter().map(|entry| entry.action).filter(|action| action.contains(name));
    let expected_actions = [alice, bob].map(|user| {
        [
            format!("lease {name} to {}@origin", user.name),
            format!("end the lease of {name} to {}@origin", user.name),
            format!("return {name} to its pool, clean"),
        ]
    });
    let lease_actions = Vec::from_iter(actions.filter(|action| !action.contains("policy")));
    assert_eq!(lease_actions, expected_actions.concat());
    let output = lender.build_hansa_command(&["leases", "release", name]).capture_output();
    assert_contains(&output.stderr, "is not a leased pool account");
    assert_contains(&release_lease(&token), "is not a leased pool account");
    assert!(fetch_leases().is_empty());
}

#[test]
#[ignore = "needs tests/system/run"]
fn locked_or_expired_account_runs_no_local_or_remote_job() {
    let guest = Account::new("guest");
    let mapping = format!("users.map = [{{ from = '*@origin', to = '{}' }}]", guest.name);
    let pair = SitePair::start("", &mapping);
    let SitePair { origin, lender, alice, bob, .. } = &pair;

    // `useradd` leaves `!` as the password, which is not a lock.
    let local_job = ["-q", "local"];
    read_job_output(lender, &submit_job(lender, bob, &local_job, "true"));
    modify_account(bob, &["--password", PASSWORD_HASH]);
    let changes: [(&[&str], &[&str], &str); 2] = [
        (&["--lock"], &["--unlock"], "is locked"),
        (&["--expiredate", "2001-01-01"], &["--expiredate", ""], "has expired"),
    ];
    for (disable, enable, expected_reason) in changes {
        modify_account(bob, disable);
        let id = submit_job(lender, bob, &local_job, "echo ran");
        wait_for_job(lender, &id, |job| job.state == JobState::Held);
        wait_for_pending_reason(
            lender,
            &id,
            &format!("the account {} {expected_reason}", bob.name),
        );
        modify_account(bob, enable);
        lender.build_pbs_command_as(bob, "qrls", &[&id]).expect_success();
        assert_eq!(read_job_output(lender, &id), "ran\n");
    }

    // After this job, the lender has cached the account as valid.
    let output = read_job_output(origin, &submit_job(origin, alice, &REMOTE_JOB, "id -un"));
    assert_eq!(output.trim(), guest.name);
    modify_account(&guest, &["--password", &format!("!{PASSWORD_HASH}")]);
    let blocker = submit_job(origin, alice, &local_job, "sleep 600");
    wait_for_job(origin, &blocker, |job| job.state == JobState::Running);
    let id = submit_job(origin, alice, &["-W", "sandbox=PRIVATE"], "id -un");
    wait_for_pending_reason(origin, &id, &format!("the account {} is locked", guest.name));
    origin.build_pbs_command_as(alice, "qdel", &[&blocker]).expect_success();
    assert_eq!(read_job_output(origin, &id).trim(), alice.name);

    let nodes = lender.list_items::<Node>(&["nodes"]).unwrap();
    assert!(nodes.iter().all(|node| node.state == NodeState::Free), "{nodes:#?}");
}

#[test]
#[ignore = "needs tests/system/run"]
fn owner_disabled_at_origin_runs_no_job_at_peer() {
    let guest = Account::new("guest");
    let mapping = format!("users.map = [{{ from = '*@origin', to = '{}' }}]", guest.name);
    let pair = SitePair::start("", &mapping);
    let SitePair { origin, alice, bob, .. } = &pair;
    modify_account(alice, &["--password", &format!("!{PASSWORD_HASH}")]);
    modify_account(bob, &["--expiredate", "2001-01-01"]);
    let ids = [(alice, "is locked"), (bob, "has expired")].map(|(owner, expected_reason)| {
        let id = submit_job(origin, owner, &REMOTE_JOB, "id -un");
        let expected_text = format!("the account {} {expected_reason}", owner.name);
        wait_for_pending_reason(origin, &id, &expected_text);
        id
    });

    // The lender runs a later job of an enabled owner, but not the earlier jobs.
    read_job_output(origin, &submit_job(origin, &guest, &REMOTE_JOB, "true"));
    for id in &ids {
        assert_eq!(origin.get_job(id).state, JobState::Queued);
    }
    modify_account(alice, &["--unlock"]);
    modify_account(bob, &["--expiredate", ""]);
    for id in &ids {
        assert_eq!(read_job_output(origin, id).trim(), guest.name);
    }
}
