//! The node resources that jobs are given: cgroups, processes, GPUs, files and directories.

pub mod cgroup;
mod device_filter;
pub mod gpus;
pub mod process_tracker;
pub mod shared_files;
pub mod tmpdir_pool;
