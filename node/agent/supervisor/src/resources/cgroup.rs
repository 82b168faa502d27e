//! Manages cgroups (v1 or v2), created only under the cgroup that the agent was started in.

use std::ffi::CString;
use std::fmt::Display;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use hansa_agent_system::hardware::{self, find_field, read_file_or_empty};
use hansa_agent_system::journal;
use hansa_agent_system::paths::AgentPaths;
use hansa_model::policy::CpuEnforcement;
use hansa_model::{ByteSize, Digest, DurationMs, ResourceUsage};
use nix::unistd::{Pid, getpid};
use serde::{Deserialize, Serialize};

use super::device_filter;
use crate::protocol::AgentOptions;

/// The leaf cgroup for the agent and supervisor. A v2 cgroup cannot both hold processes and enable
/// controllers for its children.
const DAEMON_CGROUP_NAME: &str = "daemons";
const STATE_FILE_NAME: &str = "cgroups";
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
const NVIDIA_MAJOR: u32 = 195;

/// A cgroup's directory for each controller. Several may be the same directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroups {
    is_unified: bool,
    /// The directory used to list processes and account CPU time.
    tracking_dir: PathBuf,
    cpu: Option<PathBuf>,
    memory: Option<PathBuf>,
    devices: Option<PathBuf>,
}

pub struct CgroupLimits {
    pub ncpus: u64,
    pub enforcement: CpuEnforcement,
    /// The memory limit. Zero means unlimited.
    pub mem: ByteSize,
    /// The minor numbers of the GPUs not allocated to the job.
    pub denied_gpu_minors: Vec<u32>,
}

fn write_control_file(dir: &Path, file: &str, value: impl Display) -> io::Result<()> {
    let path = dir.join(file);
    let opened = OpenOptions::new().write(true).open(&path);
    let written = opened.and_then(|mut file| file.write_all(value.to_string().as_bytes()));
    written.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// Writes `value` to the control `file` in `dir`. A missing file is ignored, because the kernel may
/// lack the feature.
fn write_control_file_if_present(dir: &Path, file: &str, value: impl Display) -> io::Result<()> {
    write_control_file(dir, file, value)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn read_number(dir: &Path, file: &str) -> Option<u64> {
    read_file_or_empty(dir.join(file)).trim().parse().ok()
}

fn read_counter(dir: &Path, file: &str, name: &str) -> Option<u64> {
    find_field(&read_file_or_empty(dir.join(file)), name, ' ')?.parse().ok()
}

/// This process's directory for a version 1 controller, or for version 2 if `controller` is empty.
fn find_own_cgroup_directory(controller: &str, memberships: &str, mounts: &str) -> Option<PathBuf> {
    let has_controller = |list: &str| list.split(',').any(|name| name == controller);
    let path = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        has_controller(controllers).then_some(path)
    })?;
    mounts.lines().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let is_match = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => controller.is_empty(),
            ["cgroup", _, options] => has_controller(options),
            _ => false,
        };
        let mut fields = mount.split(' ').skip(3);
        let (root, mount_point) = (fields.next().filter(|_| is_match)?, fields.next()?);
        Some(Path::new(mount_point).join(Path::new(path).strip_prefix(root).ok()?))
    })
}

pub fn parse_pids(listing: &str) -> impl Iterator<Item = Pid> {
    let numbers = listing.split_whitespace().filter_map(|word| word.parse().ok());
    // Zero denotes a process in another pid namespace, and `kill` would treat it as the caller's
    // process group.
    numbers.filter(|&pid| pid > 0).map(Pid::from_raw)
}

impl Cgroups {
    /// Creates the parent of all job cgroups. Also returns a description of any resources that
    /// cannot be confined.
    pub fn create_parent(
        paths: &AgentPaths,
        agent_options: &AgentOptions,
        agent_pid: Pid,
    ) -> (Option<Self>, Option<String>) {
        if agent_options.is_bare {
            return (None, Some("CPUs, memory and GPUs: the agent was started with --bare".into()));
        }
        let name =
            format!("hansa-{:.16}", Digest::from_value(paths.root().as_os_str()).to_string());
        let (memberships, mounts) =
            (read_file_or_empty("/proc/self/cgroup"), read_file_or_empty("/proc/self/mountinfo"));
        let find_own_directory =
            |controller| find_own_cgroup_directory(controller, &memberships, &mounts);
        let has_devices = agent_options.devices.iter().any(|device| device.minor.is_some());
        let result = match (find_own_directory("cpuacct"), find_own_directory("")) {
            (Some(tracking_dir), _) => {
                let create_directory = |own_dir: PathBuf| {
                    fs::create_dir_all(own_dir.join(&name)).map(|()| own_dir.join(&name))
                };
                let create_optional =
                    |controller| create_directory(find_own_directory(controller)?).ok();
                create_directory(tracking_dir).map(|tracking_dir| Self {
                    is_unified: false,
                    tracking_dir,
                    cpu: create_optional("cpu"),
                    memory: create_optional("memory"),
                    devices: has_devices.then(|| create_optional("devices")).flatten(),
                })
            }
            (None, Some(own_dir)) => {
                Self::create_unified_parent(&own_dir, &name, agent_pid, has_devices)
            }
            (None, None) => Err(io::Error::other("no cgroup filesystem is mounted")),
        };
        match result {
            Ok(cgroups) => {
                // If this save fails, the processes of an orphaned job are found by their cookie.
                let _ = journal::save_value(&paths.get_state_dir().join(STATE_FILE_NAME), &cgroups);
                let gpus_unconfined =
                    !agent_options.devices.is_empty() && cgroups.devices.is_none();
                let unconfined = [
                    (cgroups.cpu.is_none(), "CPUs"),
                    (cgroups.memory.is_none(), "memory"),
                    (gpus_unconfined, "GPUs"),
                ];
                let unconfined: Vec<_> =
                    unconfined.into_iter().filter(|entry| entry.0).map(|entry| entry.1).collect();
                let format_message = || {
                    format!(
                        "{}: the required cgroup controller is not available to the agent",
                        unconfined.join(", ")
                    )
                };
                (Some(cgroups), (!unconfined.is_empty()).then(format_message))
            }
            Err(error) => {
                (None, Some(format!("CPUs, memory and GPUs: cannot create a cgroup: {error}")))
            }
        }
    }

    /// Loads the parent cgroup that an earlier supervisor created, possibly under a different
    /// cgroup.
    pub fn load_last_used(paths: &AgentPaths) -> Option<Self> {
        journal::load_value(&paths.get_state_dir().join(STATE_FILE_NAME)).ok()?
    }

    fn create_unified_parent(
        own_dir: &Path,
        name: &str,
        agent_pid: Pid,
        has_devices: bool,
    ) -> io::Result<Self> {
        let own_dir =
            own_dir.parent().filter(|_| own_dir.ends_with(DAEMON_CGROUP_NAME)).unwrap_or(own_dir);
        let jobs_dir = own_dir.join(name);
        fs::create_dir_all(&jobs_dir)?;
        // The root cgroup has no `cgroup.type` file and may hold processes.
        if own_dir.join("cgroup.type").exists() {
            fs::create_dir_all(own_dir.join(DAEMON_CGROUP_NAME))?;
            for pid in [agent_pid, getpid()] {
                write_control_file(&own_dir.join(DAEMON_CGROUP_NAME), "cgroup.procs", pid)?;
            }
        }
        let enable_controller = |controller: &str| {
            let enable_in_directory = |dir| {
                write_control_file(dir, "cgroup.subtree_control", format_args!("+{controller}"))
            };
            enable_in_directory(own_dir)
                .and_then(|()| enable_in_directory(&jobs_dir))
                .ok()
                .map(|()| jobs_dir.clone())
        };
        // A cgroup that also contains other processes would become threaded if only `cpu` were
        // enabled.
        let memory = enable_controller("memory");
        let is_exclusive =
            memory.is_some() || read_file_or_empty(own_dir.join("cgroup.procs")).is_empty();
        let cpu = is_exclusive.then(|| enable_controller("cpu")).flatten();
        let devices = (has_devices && device_filter::is_available()).then(|| jobs_dir.clone());
        Ok(Self { is_unified: true, cpu, memory, devices, tracking_dir: jobs_dir })
    }

    fn list_directories(&self) -> Vec<&Path> {
        let optional = [&self.cpu, &self.memory, &self.devices].into_iter().flatten();
        let mut directories: Vec<_> =
            optional.chain([&self.tracking_dir]).map(PathBuf::as_path).collect();
        directories.sort_by_key(|dir| dir.as_os_str());
        directories.dedup_by_key(|dir| dir.as_os_str());
        directories
    }

    /// Returns the child cgroup `name`, without creating it.
    pub fn get_child(&self, name: &str) -> Self {
        let join_name = |dir: &Option<PathBuf>| dir.as_ref().map(|dir| dir.join(name));
        Self {
            is_unified: self.is_unified,
            tracking_dir: self.tracking_dir.join(name),
            cpu: join_name(&self.cpu),
            memory: join_name(&self.memory),
            devices: join_name(&self.devices),
        }
    }

    pub fn list_children(&self, prefix: &str) -> Vec<Self> {
        let entries = fs::read_dir(&self.tracking_dir).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| name.starts_with(prefix)).map(|name| self.get_child(&name)).collect()
    }

    pub fn create_with_limits(&self, limits: &CgroupLimits) -> io::Result<()> {
        self.list_directories().into_iter().try_for_each(fs::create_dir_all)?;
        if let Some(dir) = &self.cpu {
            self.limit_cpu(dir, limits)?;
        }
        match self.memory.as_ref().filter(|_| limits.mem != ByteSize::ZERO) {
            Some(dir) if self.is_unified => {
                write_control_file(dir, "memory.max", limits.mem.0)?;
                write_control_file_if_present(dir, "memory.swap.max", 0)?;
                write_control_file_if_present(dir, "memory.oom.group", 1)?;
            }
            Some(dir) => {
                write_control_file(dir, "memory.limit_in_bytes", limits.mem.0)?;
                write_control_file_if_present(dir, "memory.memsw.limit_in_bytes", limits.mem.0)?;
            }
            None => {}
        }
        match &self.devices {
            Some(dir) if self.is_unified => {
                device_filter::deny_devices(dir, NVIDIA_MAJOR, &limits.denied_gpu_minors)
            }
            Some(dir) => limits.denied_gpu_minors.iter().try_for_each(|minor| {
                write_control_file(
                    dir,
                    "devices.deny",
                    format_args!("c {NVIDIA_MAJOR}:{minor} rwm"),
                )
            }),
            None => Ok(()),
        }
    }

    fn limit_cpu(&self, dir: &Path, limits: &CgroupLimits) -> io::Result<()> {
        let ncpus = limits.ncpus.max(1);
        // The control file, the weight per CPU, and the maximum weight.
        let (file, weight_per_cpu, max_weight) = if self.is_unified {
            ("cpu.weight", 10, 10_000)
        } else {
            ("cpu.shares", 1024, 262_144)
        };
        if self.is_unified || ncpus > 1 {
            write_control_file(dir, file, ncpus.saturating_mul(weight_per_cpu).min(max_weight))?;
        }
        if limits.enforcement == CpuEnforcement::Shares || ncpus >= hardware::count_cpus().into() {
            return Ok(());
        }
        let file = if self.is_unified { "cpu.max" } else { "cpu.cfs_quota_us" };
        match write_control_file(dir, file, ncpus * CPU_PERIOD_MICROSECONDS) {
            // Cgroup v1 rejects a CPU quota above an ancestor cgroup's quota; the ancestor's quota
            // then applies.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            result => result,
        }
    }

    /// Lists the files that a new process writes to join this cgroup.
    pub fn list_procs_files(&self) -> Vec<CString> {
        // In v1, moving the new process's only thread through `tasks` avoids a host-wide lock.
        let file = if self.is_unified { "cgroup.procs" } else { "tasks" };
        let paths = self.list_directories().into_iter().map(|dir| dir.join(file).into_os_string());
        paths.filter_map(|path| CString::new(path.into_vec()).ok()).collect()
    }

    pub fn list_pids(&self) -> Vec<Pid> {
        parse_pids(&read_file_or_empty(self.tracking_dir.join("cgroup.procs"))).collect()
    }

    pub fn read_usage(&self) -> ResourceUsage {
        let (cpu_milliseconds, peak_file) = if self.is_unified {
            (
                read_counter(&self.tracking_dir, "cpu.stat", "usage_usec")
                    .map(|microseconds| microseconds / 1000),
                "memory.peak",
            )
        } else {
            let nanoseconds = read_number(&self.tracking_dir, "cpuacct.usage");
            (nanoseconds.map(|value| value / 1_000_000), "memory.max_usage_in_bytes")
        };
        let peak = self.memory.as_ref().and_then(|dir| read_number(dir, peak_file));
        ResourceUsage {
            walltime: DurationMs::ZERO,
            cpu_time: DurationMs(cpu_milliseconds.unwrap_or(0)),
            peak_mem: ByteSize(peak.unwrap_or(0)),
        }
    }

    /// Whether the OOM killer has killed a process in this cgroup.
    pub fn has_oom_kill(&self) -> bool {
        let file = if self.is_unified { "memory.events" } else { "memory.oom_control" };
        self.memory.as_ref().and_then(|dir| read_counter(dir, file, "oom_kill")) > Some(0)
    }

    /// Whether memory usage has reached the limit. An allocation can fail at the limit without any
    /// process being killed.
    pub fn has_reached_memory_limit(&self) -> bool {
        let Some(dir) = &self.memory else { return false };
        let count = if self.is_unified {
            read_counter(dir, "memory.events", "max")
        } else {
            ["memory.failcnt", "memory.memsw.failcnt"]
                .iter()
                .filter_map(|file| fs::read_to_string(dir.join(file)).ok()?.trim().parse().ok())
                .max()
        };
        count > Some(0)
    }

    /// Removes the cgroup's directories, except those still in use.
    pub fn remove_directories(&self) {
        for dir in self.list_directories() {
            _ = fs::remove_dir(dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_own_cgroup_directory_resolves_v1_and_v2_mounts() {
        let memberships = "4:memory:/docker/a/b\n3:cpu,cpuacct:/\n0::/system.slice/hansa.service\n";
        let mounts = "\
            30 25 0:26 /docker/a /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n\
            31 25 0:27 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
            32 25 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw,nsdelegate\n";
        let find_directory =
            |controller| find_own_cgroup_directory(controller, memberships, mounts);
        assert_eq!(find_directory("memory"), Some("/sys/fs/cgroup/memory/b".into()));
        assert_eq!(find_directory("cpu"), Some("/sys/fs/cgroup/cpu,cpuacct".into()));
        assert_eq!(
            find_directory(""),
            Some("/sys/fs/cgroup/unified/system.slice/hansa.service".into())
        );
        assert_eq!(find_directory("devices"), None);
    }

    #[test]
    fn cgroup_state_format_matches_golden_file() {
        hansa_golden::check_format::<Cgroups>("agent-cgroups");
    }
}
