//! `[execution.vm]`: the site's images, and how its nodes run virtual machines.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Acl, GlobPattern, ValidationError};
use crate::vm::VXLAN;
use crate::{ByteSize, DurationMs, ImageName, Text, ValueError};

/// The part of [`VmConfig::mem_overhead`] used by QEMU. The remainder is for the guest operating
/// system.
const QEMU_MEM_OVERHEAD: ByteSize = ByteSize::from_mib(160);
const MIN_MEM_OVERHEAD: ByteSize = ByteSize::from_mib(256);
/// Maximum length of a network interface name.
const MAX_INTERFACE_NAME_BYTES: usize = 15;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct VmConfig {
    pub images: BTreeMap<ImageName, VmImage>,
    pub qemu: Text,
    pub qemu_img: Text,
    pub accelerator: Accelerator,
    /// Timeout for a VM to boot, and for a booted VM that stops responding.
    pub boot_time: DurationMs,
    /// Timeout for copying a job's files into its VM, and separately for copying them out.
    pub copy_time: DurationMs,
    /// How long an idle VM is kept for reuse by another job of the same user.
    pub keep_idle: DurationMs,
    /// Host memory that a VM uses in addition to the memory of its jobs.
    pub mem_overhead: ByteSize,
    /// The VXLAN settings. If `vxlan` is `None`, virtual clusters cannot use VXLAN networks.
    pub vxlan: Option<VxlanConfig>,
    /// Bridges to which virtual clusters may be attached, each with the entries of an [`Acl`].
    pub bridges: BTreeMap<Text, Vec<Text>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    /// KVM on a node where it works, and otherwise TCG.
    #[default]
    Auto,
    Kvm,
    Tcg,
}

/// A VM image. Paths refer to files on the nodes. Without `kernel`, the firmware boots `disk`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct VmImage {
    /// Path of a raw or qcow2 disk image, which is opened read-only.
    pub disk: Option<Text>,
    pub kernel: Option<Text>,
    pub initrd: Option<Text>,
    /// The kernel's command line.
    pub append: Text,
    /// Whether the image starts `hansa guest`, which is required to run jobs.
    pub agent: bool,
    /// Whether the VM uses virtio devices. If false, the VM gets an IDE disk and an e1000
    /// interface, for guests without virtio drivers.
    pub virtio: bool,
    /// Additional QEMU arguments.
    pub arguments: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VxlanConfig {
    /// A node's tunnel endpoint is its first IPv4 address on a matching interface.
    pub interfaces: Vec<GlobPattern>,
    #[serde(default = "get_default_vxlan_port")]
    pub port: u16,
}

fn get_default_vxlan_port() -> u16 {
    4789
}

impl Default for VmConfig {
    fn default() -> Self {
        Self {
            images: BTreeMap::new(),
            qemu: "/usr/bin/qemu-system-x86_64".into(),
            qemu_img: "/usr/bin/qemu-img".into(),
            accelerator: Accelerator::default(),
            boot_time: DurationMs::from_secs(120),
            copy_time: DurationMs::from_secs(300),
            keep_idle: DurationMs::from_secs(300),
            mem_overhead: ByteSize::from_mib(384),
            vxlan: None,
            bridges: BTreeMap::new(),
        }
    }
}

impl Default for VmImage {
    fn default() -> Self {
        Self {
            disk: None,
            kernel: None,
            initrd: None,
            append: "root=/dev/vda rw console=ttyS0 quiet panic=-1".into(),
            agent: true,
            virtio: true,
            arguments: Vec::new(),
        }
    }
}

/// Returns the host memory of a VM whose jobs may use `mem`. The guest kernel keeps metadata for
/// each page, so part of the overhead is proportional to `mem`.
pub fn compute_vm_host_mem(mem: ByteSize, overhead: ByteSize) -> ByteSize {
    let proportional_overhead = ByteSize::from_mib((mem.0 / 32) >> 20);
    ByteSize(mem.0.saturating_add(proportional_overhead.0).saturating_add(overhead.0))
}

impl VmConfig {
    /// Finds an image by `name`, case-insensitively like all resource values.
    pub fn find_image(&self, name: &str) -> Option<&VmImage> {
        self.images
            .iter()
            .find(|entry| entry.0.as_str().eq_ignore_ascii_case(name))
            .map(|entry| entry.1)
    }

    pub fn get_bridge_acl(&self, name: &str) -> Option<Acl> {
        parse_acl(self.bridges.get(name)?).ok()
    }

    pub fn compute_host_mem(&self, mem: ByteSize) -> ByteSize {
        compute_vm_host_mem(mem, self.mem_overhead)
    }

    /// Returns the guest's memory size, excluding QEMU's page tables, which grow with the guest and
    /// are charged to the VM's cgroup.
    pub fn compute_guest_mem(&self, mem: ByteSize) -> ByteSize {
        ByteSize(self.compute_host_mem(mem).0.saturating_sub(QEMU_MEM_OVERHEAD.0 + mem.0 / 128))
    }

    pub(super) fn validate_config(&self) -> Result<(), ValidationError> {
        check_absolute_path("qemu", &self.qemu)?;
        check_absolute_path("qemu_img", &self.qemu_img)?;
        for (key, timeout) in [("boot_time", self.boot_time), ("copy_time", self.copy_time)] {
            if timeout < DurationMs::from_secs(1) {
                return Err(ValidationError::new(key, "the duration must be at least 1 second"));
            }
        }
        if self.mem_overhead < MIN_MEM_OVERHEAD {
            return Err(ValidationError::new(
                "mem_overhead",
                format!("the size must be {MIN_MEM_OVERHEAD} or more"),
            ));
        }
        if self.vxlan.as_ref().is_some_and(|vxlan| vxlan.interfaces.is_empty() || vxlan.port == 0) {
            return Err(ValidationError::new(
                "vxlan",
                "the table needs an interface and a port other than 0",
            ));
        }
        for (name, users) in &self.bridges {
            if name.len() > MAX_INTERFACE_NAME_BYTES
                || name.parse::<ImageName>().is_err()
                || name == VXLAN
            {
                return Err(ValidationError::from_key_path(
                    ["bridges", name],
                    "a bridge cannot have this name",
                ));
            }
            parse_acl(users)
                .map_err(|error| ValidationError::from_key_path(["bridges", name], error))?;
        }
        for (name, image) in &self.images {
            let is_shadowed = self
                .find_image(name.as_str())
                .is_some_and(|first_match| !std::ptr::eq(first_match, image));
            if is_shadowed {
                return Err(ValidationError::from_key_path(
                    ["images", name.as_str()],
                    "another image's name differs only in case",
                ));
            }
            image
                .validate_image()
                .map_err(|error| error.with_parent_key(name.as_str()).with_parent_key("images"))?;
        }
        Ok(())
    }
}

impl VmImage {
    pub fn iter_files(&self) -> impl Iterator<Item = (&'static str, &Text)> {
        let paths = [("disk", &self.disk), ("kernel", &self.kernel), ("initrd", &self.initrd)];
        paths.into_iter().filter_map(|(key, path)| Some((key, path.as_ref()?)))
    }

    fn validate_image(&self) -> Result<(), ValidationError> {
        for (key, path) in self.iter_files() {
            check_absolute_path(key, path)?;
        }
        if self.disk.is_none() && self.kernel.is_none() {
            Err(ValidationError::new("disk", "an image needs a `disk`, a `kernel`, or both"))
        } else if self.kernel.is_none() && self.initrd.is_some() {
            Err(ValidationError::new("initrd", "initrd needs a `kernel`"))
        } else if self.kernel.is_none() && self.append != Self::default().append {
            Err(ValidationError::new("append", "append needs a `kernel`"))
        } else if self.agent && !self.virtio {
            Err(ValidationError::new("virtio", "an agent needs virtio; set `agent = false` too"))
        } else {
            Ok(())
        }
    }
}

fn parse_acl(entries: &[Text]) -> Result<Acl, ValueError> {
    Acl::parse(entries.iter().map(Text::as_str))
}

fn check_absolute_path(key: &str, path: &str) -> Result<(), ValidationError> {
    if path.starts_with('/') {
        Ok(())
    } else {
        Err(ValidationError::new(key, "the path must be absolute"))
    }
}
