//! A per-test demo grid in a temporary directory.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::command::read_text;
use crate::daemon::{ADDRESS_IN_USE_MESSAGE, retry_while_port_in_use};
use crate::{JobBarrier, Site, build_hansa_command, run_cleanup};

/// Builds a [`Grid`]. The default is one site with one node of four CPUs that runs jobs without
/// cgroups or a login shell (`--bare`).
#[must_use]
pub struct GridBuilder {
    site_count: usize,
    node_count: usize,
    cpu_count: usize,
    replica_count: usize,
    has_shared_files: bool,
    is_bare: bool,
    policy_fragments: Vec<String>,
}

impl GridBuilder {
    pub fn with_sites(self, site_count: usize) -> Self {
        Self { site_count, ..self }
    }

    /// Sets the number of nodes per site. With `node_count` 0, add nodes with [`Site::add_node`].
    pub fn with_nodes(self, node_count: usize) -> Self {
        Self { node_count, ..self }
    }

    pub fn with_cpus(self, cpu_count: usize) -> Self {
        Self { cpu_count, ..self }
    }

    pub fn with_replicas(self, replica_count: usize) -> Self {
        Self { replica_count, ..self }
    }

    pub fn without_shared_files(self) -> Self {
        Self { has_shared_files: false, ..self }
    }

    /// Runs each job in a cgroup, if the user has permission to create one.
    pub fn with_cgroups(self) -> Self {
        self.with_login_shell().with_policy("execution.login_shell = false")
    }

    /// Runs jobs in cgroups and under a login shell. Use sparingly: the login shell sources the
    /// profile of the user who runs the tests.
    pub fn with_login_shell(self) -> Self {
        Self { is_bare: false, ..self }
    }

    /// Adds a TOML `fragment` that [`Site::merge_policy`] merges into every site's policy.
    pub fn with_policy(mut self, fragment: &str) -> Self {
        self.policy_fragments.push(fragment.to_owned());
        self
    }

    #[track_caller]
    pub fn start_grid(self) -> Grid {
        // Use /tmp, not TMPDIR, which may make socket paths exceed the length limit.
        let root = tempfile::Builder::new().prefix("hansa-").tempdir_in("/tmp");
        let mut grid =
            Grid { root: root.expect("failed to create a temporary directory"), sites: Vec::new() };
        let counts = [self.site_count, self.node_count, self.cpu_count, self.replica_count]
            .map(|count| count.to_string());
        let mut command = build_hansa_command(&["demo", "up", "--dir"]).arg(grid.get_directory());
        for (flag, count) in ["--sites", "--nodes", "--cpus", "--replicas"].iter().zip(&counts) {
            command = command.arg(flag).arg(count);
        }
        for (flag, is_enabled) in
            [("--no-shared-files", !self.has_shared_files), ("--bare", self.is_bare)]
        {
            command = if is_enabled { command.arg(flag) } else { command };
        }
        let output = command.capture_output();
        if output.stderr.contains(ADDRESS_IN_USE_MESSAGE) {
            // Another test's grid bound the same port concurrently, so retry.
            return self.start_grid();
        }
        output.expect_success();
        grid.sites =
            (1..=self.site_count).map(|number| Site::new(grid.get_directory(), number)).collect();
        for site in &grid.sites {
            for fragment in &self.policy_fragments {
                site.merge_policy(fragment);
            }
        }
        grid
    }
}

/// A running grid. Dropping it stops every process. If the test failed, it also prints the tail of
/// each log, and keeps the directory when `HANSA_KEEP` is set.
pub struct Grid {
    root: TempDir,
    sites: Vec<Site>,
}

impl Grid {
    pub fn builder() -> GridBuilder {
        let policy_fragments = Vec::new();
        GridBuilder {
            site_count: 1,
            node_count: 1,
            cpu_count: 4,
            replica_count: 1,
            has_shared_files: true,
            is_bare: true,
            policy_fragments,
        }
    }

    pub fn get_directory(&self) -> &Path {
        self.root.path()
    }

    /// Returns the site named `site<number>`; `number` is 1-based.
    pub fn get_site(&self, number: usize) -> &Site {
        &self.sites[number - 1]
    }

    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// Creates a barrier that blocks jobs until it is released.
    pub fn create_barrier(&self, name: &str) -> JobBarrier {
        JobBarrier::new(self.get_directory().join("gates").join(name))
    }

    /// Starts every stopped process and waits until the grid is ready.
    #[track_caller]
    pub fn start_processes(&self) {
        retry_while_port_in_use(|| {
            build_hansa_command(&["demo", "up", "--dir"]).arg(self.get_directory())
        });
    }

    /// Kills every process, including jobs, like a power failure. State on disk is kept.
    #[track_caller]
    pub fn stop_processes(&self) {
        build_hansa_command(&["demo", "down", "--dir"]).arg(self.get_directory()).expect_success();
    }

    fn print_logs(&self) {
        for file in
            list_directory(self.get_directory()).iter().flat_map(|site| list_directory(site))
        {
            if file.extension().is_some_and(|extension| extension == "log") {
                let text = read_text(&file);
                let lines: Vec<_> = text.lines().collect();
                let tail = &lines[lines.len().saturating_sub(20)..];
                eprintln!("==> {} <==\n{}", file.display(), tail.join("\n"));
            }
        }
    }
}

impl Drop for Grid {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_logs();
            self.root.disable_cleanup(std::env::var_os("HANSA_KEEP").is_some());
        }
        run_cleanup(|| self.stop_processes());
    }
}

fn list_directory(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
