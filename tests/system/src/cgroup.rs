//! A cgroup for one simulated host. The agent's cgroups are its children and are removed
//! recursively.

use std::fs;
use std::path::{Path, PathBuf};

use hansa_tests::{run_cleanup, wait_until};

/// The cgroup v1 controllers that an agent uses, and the empty name of the v2 hierarchy.
const HIERARCHIES: [&str; 4] = ["cpu", "cpuacct", "memory", ""];

/// A child of the test's cgroup. Drop the `Cgroup` after the value that kills the processes in the
/// cgroup.
pub struct Cgroup {
    directories: Vec<PathBuf>,
}

impl Cgroup {
    pub fn new(name: &str) -> Self {
        let memberships =
            fs::read_to_string("/proc/self/cgroup").expect("failed to read /proc/self/cgroup");
        let parent_dirs = memberships.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let dir = Path::new("/sys/fs/cgroup").join(controllers).join(path.get(1..)?);
            let is_used =
                controllers.split(',').any(|controller| HIERARCHIES.contains(&controller));
            (is_used && dir.join("cgroup.procs").exists()).then_some(dir)
        });
        let directories: Vec<_> =
            parent_dirs.map(|dir| dir.join(format!("{name}-{}", std::process::id()))).collect();
        for dir in &directories {
            fs::create_dir(dir).expect("failed to create the cgroup");
        }
        Self { directories }
    }

    /// Returns shell code that moves the calling shell into this cgroup.
    pub fn build_join_script(&self) -> String {
        self.directories
            .iter()
            .map(|dir| format!("echo $$ > {:?}\n", dir.join("cgroup.procs")))
            .collect()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        run_cleanup(|| {
            wait_until("the cgroups are removed", || {
                self.directories.iter().all(|dir| remove_cgroup(dir))
            });
        });
    }
}

/// Removes `cgroup` recursively and returns whether it no longer exists. Removal fails until its
/// last process has exited.
fn remove_cgroup(cgroup: &Path) -> bool {
    let paths = fs::read_dir(cgroup).into_iter().flatten().flatten().map(|entry| entry.path());
    for child in paths.filter(|path| path.is_dir()) {
        _ = remove_cgroup(&child);
    }
    fs::remove_dir(cgroup).is_ok() || !cgroup.exists()
}
