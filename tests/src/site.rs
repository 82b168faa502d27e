//! Test client for one site of a grid, with user and operator commands.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hansa_views::{Job, JobState, Node, PendingExplanation, Queue};
use toml::{Table, Value};

use crate::command::read_text;
use crate::wait::poll_until_ok;
use crate::{Daemon, TestCommand, build_hansa_command};

pub struct Site {
    name: String,
    grid_dir: PathBuf,
    /// Variables exported by the site's `env` file.
    environment: Vec<(String, String)>,
}

/// Methods that build commands and access files in the site's work directory.
impl Site {
    pub(crate) fn new(grid_dir: &Path, number: usize) -> Self {
        let name = format!("site{number}");
        let env_command = TestCommand::new("/bin/sh").args(&["-c", ". \"$0\" && env"]);
        let variables = env_command.arg(grid_dir.join(&name).join("env")).expect_success();
        let environment = (variables.lines().filter_map(|line| line.split_once('=')))
            .filter(|(name, _)| *name == "PATH" || name.starts_with("HANSA_"))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        let site = Self { name, grid_dir: grid_dir.to_owned(), environment };
        std::fs::create_dir_all(site.get_work_directory())
            .expect("failed to create the work directory");
        site
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn get_directory(&self) -> PathBuf {
        self.grid_dir.join(&self.name)
    }

    /// Returns the working directory of commands, which is also where job output is written.
    pub fn get_work_directory(&self) -> PathBuf {
        self.get_directory().join("work")
    }

    /// Builds a command that runs `program` with the site's environment, for example
    /// `site.build_command("qdel", &[&id]).expect_success()`.
    pub fn build_command(&self, program: &str, args: &[&str]) -> TestCommand {
        let command = TestCommand::new(program).args(args).current_dir(self.get_work_directory());
        self.environment.iter().fold(command, |command, (name, value)| command.env(name, value))
    }

    pub fn build_hansa_command(&self, args: &[&str]) -> TestCommand {
        self.build_command("hansa", args)
    }

    pub fn build_shell_command(&self, script: &str) -> TestCommand {
        self.build_command("/bin/sh", &["-c", script])
    }

    /// Writes `text` to the executable file `name` in the work directory and returns its absolute
    /// path.
    pub fn write_file(&self, name: &str, text: &str) -> String {
        let path = self.get_work_directory().join(name);
        std::fs::create_dir_all(path.parent().expect("path must have a parent"))
            .expect("failed to create the parent directory");
        std::fs::write(&path, text).expect("failed to write the file");
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755))
            .expect("failed to set the file mode");
        path.display().to_string()
    }

    #[track_caller]
    pub fn read_file(&self, name: &str) -> String {
        let path = self.get_work_directory().join(name);
        assert!(path.exists(), "file {} does not exist", path.display());
        read_text(&path)
    }
}

/// Methods that submit, query and wait for jobs.
impl Site {
    /// Builds a `qsub` command that reads `script` from standard input. Prepends `#!/bin/sh` unless
    /// `script` has a `#!` line.
    pub fn build_qsub_command(&self, options: &[&str], script: &str) -> TestCommand {
        let shebang = if script.starts_with("#!") { "" } else { "#!/bin/sh\n" };
        self.build_command("qsub", options).stdin(format!("{shebang}{script}\n"))
    }

    /// Submits `script`, asserts that it is accepted and returns the job id.
    #[track_caller]
    pub fn submit_job(&self, options: &[&str], script: &str) -> String {
        self.build_qsub_command(options, script).expect_success().trim().to_owned()
    }

    #[track_caller]
    pub fn get_job(&self, id: &str) -> Job {
        self.build_hansa_command(&["jobs", "--json", id]).parse_json_output::<Vec<Job>>().remove(0)
    }

    /// Returns the tasks of the array job `id`.
    #[track_caller]
    pub fn list_tasks(&self, id: &str) -> Vec<Job> {
        self.build_hansa_command(&["jobs", "--json", "--tasks", id])
            .parse_json_output::<Vec<Job>>()
            .split_off(1)
    }

    /// Returns the attributes of job `id` from `qstat -x -f -F json`.
    #[track_caller]
    pub fn get_qstat_attributes(&self, id: &str) -> serde_json::Value {
        let mut document: serde_json::Value =
            self.build_command("qstat", &["-xf", "-F", "json", id]).parse_json_output();
        document["Jobs"][id].take()
    }

    #[track_caller]
    pub fn get_pending_explanation(&self, id: &str) -> PendingExplanation {
        self.build_hansa_command(&["why", "--json", id]).parse_json_output()
    }

    #[track_caller]
    pub fn wait_for_job(&self, id: &str, predicate: impl Fn(&Job) -> bool) -> Job {
        self.wait_for_item(&["jobs", id], predicate)
    }

    #[track_caller]
    pub fn wait_for_state(&self, id: &str, state: JobState) -> Job {
        self.wait_for_job(id, |job| job.state == state)
    }

    /// Waits until job `id` is running and its executor has reported the placement.
    #[track_caller]
    pub fn wait_until_running(&self, id: &str) -> Job {
        self.wait_for_job(id, |job| job.state == JobState::Running && job.started.is_some())
    }

    #[track_caller]
    pub fn wait_for_completion(&self, id: &str) -> Job {
        self.wait_for_state(id, JobState::Finished)
    }

    /// Waits until the summary or any site's pending reason for job `id` contains `expected_text`.
    #[track_caller]
    pub fn wait_for_pending_reason(&self, id: &str, expected_text: &str) -> PendingExplanation {
        let result = poll_until_ok(|| {
            let explanation = self.get_pending_explanation(id);
            let has_site_match =
                explanation.sites.iter().any(|site| site.reason.contains(expected_text));
            if has_site_match || explanation.summary.contains(expected_text) {
                Ok(explanation)
            } else {
                Err(explanation)
            }
        });
        result.unwrap_or_else(|explanation| {
            panic!("timed out waiting for {expected_text:?} in {explanation:#?}")
        })
    }

    /// Waits until job `id` has finished and returns the contents of its stdout file.
    #[track_caller]
    pub fn read_job_stdout(&self, id: &str) -> String {
        self.read_file(&self.wait_for_completion(id).stdout)
    }

    #[track_caller]
    pub fn read_job_stderr(&self, id: &str) -> String {
        self.read_file(&self.wait_for_completion(id).stderr)
    }
}

/// Methods that query and wait for nodes, queues and peers.
impl Site {
    #[track_caller]
    pub fn get_node(&self, name: &str) -> Node {
        self.wait_for_node(name, |_| true)
    }

    #[track_caller]
    pub fn wait_for_node(&self, name: &str, predicate: impl Fn(&Node) -> bool) -> Node {
        self.wait_for_item(&["nodes"], |node: &Node| node.name == name && predicate(node))
    }

    #[track_caller]
    pub fn wait_for_queue(&self, name: &str, predicate: impl Fn(&Queue) -> bool) -> Queue {
        self.wait_for_item(&["queues"], |queue: &Queue| queue.name == name && predicate(queue))
    }

    #[track_caller]
    pub fn wait_for_peer(&self, name: &str, predicate: impl Fn(&crate::json::Site) -> bool) {
        self.wait_for_item(&["sites"], |site: &crate::json::Site| {
            site.name == name && predicate(site)
        });
    }

    /// Waits until `hansa doctor` reports a diagnostic of `kind`, and returns its summary.
    #[track_caller]
    pub fn wait_for_diagnostic(&self, kind: &str) -> String {
        let diagnostic = self.wait_for_item(&["doctor"], |diagnostic: &serde_json::Value| {
            diagnostic["kind"] == kind
        });
        diagnostic["summary"].as_str().expect("summary must be a string").to_owned()
    }

    /// Polls the listing `command` until an item satisfies `predicate`. Tolerates server restarts.
    #[track_caller]
    pub fn wait_for_item<T>(&self, command: &[&str], predicate: impl Fn(&T) -> bool) -> T
    where
        T: serde::de::DeserializeOwned,
    {
        let result = poll_until_ok(|| {
            let output = self.build_hansa_command(command).arg("--json").capture_output();
            let items: Vec<T> = serde_json::from_str(&output.stdout).unwrap_or_default();
            items.into_iter().find(&predicate).ok_or(output)
        });
        match result {
            Ok(item) => item,
            Err(last_output) => panic!(
                "timed out; {} printed\n{}{}",
                last_output.command_line, last_output.stdout, last_output.stderr
            ),
        }
    }
}

/// Methods that edit and apply the site's policy.
impl Site {
    /// Returns the file passed to `hansa config apply`. Script paths are resolved relative to it.
    pub fn get_policy_path(&self) -> PathBuf {
        self.get_directory().join("policy.toml")
    }

    /// Modifies the active policy with `edit` and applies the result.
    #[track_caller]
    pub fn edit_policy(&self, edit: impl FnOnce(&mut Table)) {
        let mut policy: Table = self
            .build_hansa_command(&["config", "show"])
            .expect_success()
            .parse()
            .expect("the policy must be valid TOML");
        edit(&mut policy);
        self.build_apply_policy_command(&policy.to_string()).expect_success();
    }

    /// Merges `fragment` into the active policy. Tables are merged by key; other values are
    /// replaced.
    #[track_caller]
    pub fn merge_policy(&self, fragment: &str) {
        let fragment = fragment.parse().unwrap_or_else(|error| panic!("{error}"));
        self.edit_policy(|policy| merge_tables(policy, fragment));
    }

    /// Writes `text` to the policy file and builds the command that applies it as the whole policy.
    pub fn build_apply_policy_command(&self, text: &str) -> TestCommand {
        std::fs::write(self.get_policy_path(), text).expect("failed to write the policy file");
        self.build_hansa_command(&["config", "apply"]).arg(self.get_policy_path())
    }
}

/// Methods that access and start the site's server and agent processes.
impl Site {
    /// Returns the server of replica `replica_id` (1-based).
    pub fn get_server(&self, replica_id: usize) -> Daemon {
        self.get_daemon(format!("server-{replica_id}"))
    }

    /// Returns the agent of node `siteN-n<number>`.
    pub fn get_agent(&self, number: usize) -> Daemon {
        self.get_daemon(format!("{}-n{number}", self.name))
    }

    /// Starts an additional agent with the `hansa agent` arguments `options`, and waits until it
    /// has joined the site.
    #[track_caller]
    pub fn add_node(&self, name: &str, options: &[&str]) -> Daemon {
        let command = build_hansa_command(&["demo", "add-node", &self.name, name, "--dir"]);
        command.arg(&self.grid_dir).arg("--").args(options).expect_success();
        self.get_daemon(name.to_owned())
    }

    pub fn get_daemon(&self, name: String) -> Daemon {
        Daemon { grid_dir: self.grid_dir.clone(), site: self.name.clone(), name }
    }
}

fn merge_tables(target: &mut Table, source: Table) {
    for (key, value) in source {
        match (target.get_mut(&key), value) {
            (Some(Value::Table(target)), Value::Table(source)) => merge_tables(target, source),
            (_, value) => _ = target.insert(key, value),
        }
    }
}
