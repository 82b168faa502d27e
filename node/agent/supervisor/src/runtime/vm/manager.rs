//! The state that all of a node's virtual machines share.

use std::sync::{Mutex, OnceLock};

use super::network::VxlanSegments;
use super::pool::VmPool;
use crate::job_table::JobTable;

pub struct VmManager {
    pub pool: VmPool,
    pub segments: VxlanSegments,
    pub is_kvm_usable: OnceLock<bool>,
    pub job_table: &'static Mutex<JobTable>,
}

impl VmManager {
    pub fn new(job_table: &'static Mutex<JobTable>) -> Self {
        Self {
            pool: VmPool::new(job_table),
            segments: VxlanSegments::default(),
            is_kvm_usable: OnceLock::new(),
            job_table,
        }
    }
}
