//! Stores, backups and agent directories written by a released version open without data loss.

use std::fs;
use std::net::UdpSocket;
use std::path::PathBuf;

use hansa_tests::json::{Job, JobState};
use hansa_tests::{
    BackgroundCommand, TestCommand, build_hansa_command, wait_for_value, wait_until,
};
use serde_json::Value;
use tempfile::TempDir;

/// Fields that depend on the time, the release, or the connection state of agents and peers.
const VOLATILE_FIELDS: [&str; 11] = [
    "comment",
    "end",
    "estimated",
    "estimated_start",
    "load",
    "members",
    "pbs_version",
    "resources_used",
    "timestamp",
    "unreachable_since",
    "usage",
];

/// One site of the version 1 fixture, with a server of the current version running on its
/// directory.
struct StoredSite {
    _server: BackgroundCommand,
    name: &'static str,
    root: TempDir,
}

impl StoredSite {
    fn open_store(name: &'static str) -> Self {
        let root = unpack_fixture();
        let directory = root.path().join(format!("grid/{name}/server-1"));
        let config_path = directory.join("server.toml");
        let mut config: toml::Table = fs::read_to_string(&config_path).unwrap().parse().unwrap();
        let address = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        config["listen"] = address.to_string().into();
        config["socket"] = root.path().join("server.sock").to_str().unwrap().into();
        fs::write(config_path, config.to_string()).unwrap();
        Self::start_server(name, root, directory)
    }

    fn restore_backup(name: &'static str) -> Self {
        let root = unpack_fixture();
        let directory = root.path().join("restored");
        let restore = build_hansa_command(&["restore", "--listen", "127.0.0.1:0", "--socket"]);
        let restore = restore.arg(root.path().join("server.sock")).arg("--dir").arg(&directory);
        restore.arg(root.path().join(format!("expected/{name}.backup"))).expect_success();
        Self::start_server(name, root, directory)
    }

    fn start_server(name: &'static str, root: TempDir, directory: PathBuf) -> Self {
        build_hansa_command(&["links"]).arg(root.path().join("bin")).expect_success();
        let site = Self {
            _server: build_hansa_command(&["server", "--dir"]).arg(directory).spawn(),
            name,
            root,
        };
        wait_until("the server responds", || {
            site.build_hansa_command(&["status"]).capture_output().code == Some(0)
        });
        site
    }

    fn configure_command(&self, command: TestCommand) -> TestCommand {
        let socket = self.root.path().join("server.sock");
        command.env("HANSA_SOCKET", socket).env("TZ", "UTC").current_dir(self.root.path())
    }

    fn build_hansa_command(&self, arguments: &[&str]) -> TestCommand {
        self.configure_command(build_hansa_command(arguments))
    }

    fn build_pbs_command(&self, name: &str, arguments: &[&str]) -> TestCommand {
        self.configure_command(
            TestCommand::new(self.root.path().join("bin").join(name)).args(arguments),
        )
    }

    fn get_job(&self, id: &str) -> Job {
        self.build_hansa_command(&["jobs", "--json", id]).parse_json_output::<Vec<Job>>().remove(0)
    }

    fn read_expected(&self, suffix: &str) -> String {
        let path = self.root.path().join(format!("expected/{}.{suffix}", self.name));
        fs::read_to_string(path).unwrap()
    }

    fn assert_listings_match_fixture(&self) {
        let build_list_command =
            |arguments: &[&str]| self.build_hansa_command(arguments).arg("--json");
        for (name, command) in [
            ("jobs", build_list_command(&["jobs", "--all", "--tasks"])),
            ("qstat", self.build_pbs_command("qstat", &["-xtf", "-F", "json"])),
            ("queues", build_list_command(&["queues"])),
            ("nodes", build_list_command(&["nodes"])),
            ("audit", build_list_command(&["audit"])),
            ("verdicts", build_list_command(&["verdicts"])),
            ("report", build_list_command(&["report", "--since", "2020-01-01T00:00"])),
        ] {
            let mut expected: Value =
                serde_json::from_str(&self.read_expected(&format!("{name}.json"))).unwrap();
            if name == "nodes" {
                // `state` and `cuda_version` require a connected agent.
                let node = expected[0].as_object_mut().unwrap();
                node.remove("state").unwrap();
                node["resources"].as_object_mut().unwrap().remove("cuda_version").unwrap();
            }
            let mut actual: Value = command.parse_json_output();
            if name == "audit" {
                // The restore and the upgrade add entries.
                actual.as_array_mut().unwrap().retain(|entry| entry["operator"] != "_server");
            }
            assert_json_contains(&actual, &expected, &format!("{}: {name}", self.name));
        }
        let reservations = self.build_pbs_command("pbs_rstat", &["-f"]).expect_success();
        let expected = self.read_expected("reservations");
        for line in expected.lines().filter(|line| !line.starts_with("reserve_state")) {
            assert!(reservations.contains(line), "{line:?} is not in {reservations}");
        }
        let policy = self.build_hansa_command(&["config", "show"]).expect_success();
        assert_eq!(policy, include_str!("../golden/policy/site.toml"));
    }
}

fn unpack_fixture() -> TempDir {
    // Use /tmp, not TMPDIR, which may make socket paths exceed the length limit.
    let root = tempfile::Builder::new().prefix("hansa-").tempdir_in("/tmp").unwrap();
    hansa_golden::unpack_sites(hansa_model::Version::FIRST, root.path());
    root
}

/// Asserts that `actual` equals `expected`, ignoring `VOLATILE_FIELDS` and fields that only
/// `actual` has.
fn assert_json_contains(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            for (key, expected) in expected {
                if !VOLATILE_FIELDS.contains(&key.as_str()) {
                    let actual = actual.get(key).unwrap_or(&Value::Null);
                    assert_json_contains(actual, expected, &format!("{path}.{key}"));
                }
            }
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
                assert_json_contains(actual, expected, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(actual, expected, "at {path}"),
    }
}

#[test]
fn version_1_stores_and_backups_match_recorded_listings() {
    for name in ["site1", "site2"] {
        StoredSite::open_store(name).assert_listings_match_fixture();
        StoredSite::restore_backup(name).assert_listings_match_fixture();
    }
}

#[test]
fn version_1_jobs_and_policy_remain_effective() {
    let site = StoredSite::open_store("site1");
    // A job update refers to the job's options by digest. Job 10 is stored in the snapshot and job
    // 17 in the log.
    for (held, dependent) in [("10", "11"), ("17", "18")] {
        site.build_pbs_command("qalter", &["-N", "renamed", held]).expect_success();
        assert_eq!(site.get_job(held).name, "renamed");
        site.build_pbs_command("qdel", &[held]).expect_success();
        assert_eq!(site.get_job(dependent).state, JobState::Finished);
    }
    site.build_pbs_command("qalter", &["-W", "timezone=UTC", "12"]).expect_success();
    let next_start = serde_json::to_string(&site.get_job("12").estimated_start).unwrap();
    assert!(next_start.ends_with("T08:30:00Z\""), "{next_start}");

    let error_message =
        site.build_pbs_command("qsub", &["-N", "forbidden"]).stdin("true").expect_failure();
    assert!(
        error_message.contains("the name forbidden is reserved for OPERATORS"),
        "{error_message}"
    );
    assert_eq!(
        site.build_pbs_command("qsub", &["-h"]).stdin("true").expect_success(),
        "22.site1\n"
    );
}

#[test]
fn agent_reports_all_launches_in_version_1_directory() {
    let site = StoredSite::open_store("site1");
    site.build_hansa_command(&["node", "drain", "site1-n1", "--reason", "no further launch"])
        .expect_success();
    // The fixture's certificate expires and the server address has changed, so the agent rejoins
    // with its stored key.
    let directory = site.root.path().join("grid/site1/site1-n1");
    fs::remove_file(directory.join("membership")).unwrap();
    let agent =
        build_hansa_command(&["agent", "--bare", "--name", "site1-n1", "--dir"]).arg(directory);
    let _agent = agent
        .env("HANSA_JOIN_TOKEN", site.build_hansa_command(&["token"]).expect_success())
        .spawn();

    let exit_status =
        wait_for_value("the stored exit status is reported", || site.get_job("4").exit_status);
    assert_eq!(exit_status, 7);
    // The supervisor of jobs 2[3], 3, 5 and 6 no longer exists, as after a reboot.
    for id in ["2[3]", "3", "5", "6"] {
        wait_until(&format!("{id} is requeued"), || site.get_job(id).state == JobState::Queued);
    }
    assert_eq!(site.get_job("3").run_count, 1);
}
