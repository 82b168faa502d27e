//! Builds QEMU's arguments, and the descriptors that they refer to, from a [`VmSpec`].

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, fchown};
use std::path::Path;

use hansa_model::policy::{VmConfig, VmImage};
use hansa_model::{ByteSize, ExitReason};

use crate::process::{RunningProcess, get_fd_path};
use crate::qmp::QEMU_TIMEOUT;
use crate::{Error, ProcessLauncher, Tap};

/// The name of the virtio-serial port that connects the guest agent to its host.
pub const AGENT_PORT: &str = "hansa.agent";
const QCOW2_MAGIC: [u8; 4] = *b"QFI\xfb";
/// QEMU's seccomp options: deny spawning, privilege changes, resource control and obsolete system
/// calls.
const SANDBOX_OPTIONS: &str =
    "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

pub struct VmSpec<'a> {
    pub config: &'a VmConfig,
    pub image: &'a VmImage,
    pub ncpus: u64,
    /// The memory available to jobs in the VM. The guest gets more, for its own overhead.
    pub mem: ByteSize,
    pub use_kvm: bool,
    pub interface: Option<NetworkInterface>,
    /// A directory on the filesystem that stores the disk and the saved memory.
    pub dir: &'a Path,
    /// The uid that QEMU runs as.
    pub owner_uid: u32,
}

/// A VM's network interface.
pub struct NetworkInterface {
    pub tap: Tap,
    pub mac: [u8; 6],
}

#[derive(Default)]
pub(crate) struct QemuCommandLine {
    pub arguments: Vec<OsString>,
    pub inherited_fds: Vec<OwnedFd>,
}

impl QemuCommandLine {
    /// Builds QEMU's command line from `spec`, and creates the copy-on-write disk.
    pub fn from_spec(spec: &VmSpec, launcher: &dyn ProcessLauncher) -> Result<Self, Error> {
        let (image, mut command_line) = (spec.image, Self::default());
        command_line.add_arguments(&[
            &spec.config.qemu,
            "-nodefaults",
            "-no-user-config",
            "-display",
            "none",
        ]);
        command_line.add_arguments(&[
            "-sandbox",
            SANDBOX_OPTIONS,
            "-machine",
            "pc",
            "-smp",
            &spec.ncpus.to_string(),
        ]);
        command_line.add_arguments(&[
            "-m",
            &format!("{}M", spec.config.compute_guest_mem(spec.mem).0 >> 20),
        ]);
        command_line.add_arguments(&match spec.use_kvm {
            true => ["-accel", "kvm", "-cpu", "host"],
            // Without `tb-size`, TCG's translated code would take up to a gigabyte.
            false => ["-accel", "tcg,tb-size=48", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt"],
        });
        for (option, path) in [("-kernel", &image.kernel), ("-initrd", &image.initrd)] {
            if let Some(path) = path {
                let file = command_line.inherit_file(open_image_file(path)?);
                command_line.add_arguments(&[option, &file]);
            }
        }
        if image.kernel.is_some() {
            command_line.add_arguments(&["-append", &image.append]);
        }
        if let Some(base) = &image.disk {
            let disk = command_line.create_overlay_disk(spec, base, launcher)?;
            let bus = if image.virtio { "virtio" } else { "ide" };
            // The disk is discarded with the VM, so it never needs flushing.
            let options = "format=qcow2,cache=unsafe,werror=report";
            command_line.add_arguments(&["-drive", &format!("file={disk},if={bus},{options}")]);
        }
        if let Some(interface) = &spec.interface {
            command_line.add_network_interface(interface, image);
        }
        if image.virtio {
            command_line.add_arguments(&["-device", "virtio-rng-pci"]);
        }
        if image.agent {
            // A reboot would lose the guest's jobs, so QEMU exits instead.
            command_line.add_arguments(&["-no-reboot", "-device", "virtio-serial-pci", "-device"]);
            command_line
                .add_arguments(&[&format!("virtserialport,chardev=agent,name={AGENT_PORT}")]);
        }
        command_line.add_arguments(&[
            "-serial",
            "chardev:console",
            "-mon",
            "chardev=monitor,mode=control",
        ]);
        command_line.arguments.extend(image.arguments.iter().map(Into::into));
        Ok(command_line)
    }

    pub fn add_arguments(&mut self, arguments: &[&str]) {
        self.arguments.extend(arguments.iter().map(Into::into));
    }

    /// Adds a connected socket as the character device `id`.
    pub fn add_socket(&mut self, id: &str, socket: OwnedFd) {
        self.add_arguments(&["-chardev", &format!("socket,id={id},fd={}", socket.as_raw_fd())]);
        self.inherited_fds.push(socket);
    }

    fn add_network_interface(&mut self, interface: &NetworkInterface, image: &VmImage) {
        let model = match (image.virtio, interface.tap.get_mtu()) {
            (true, Some(mtu)) => format!("virtio-net-pci,host_mtu={mtu}"),
            (true, None) => "virtio-net-pci".into(),
            (false, _) => "e1000".into(),
        };
        let mac = interface.mac.map(|byte| format!("{byte:02x}")).join(":");
        self.add_arguments(&[
            "-netdev",
            &format!("tap,id=net,fd={}", interface.tap.as_fd().as_raw_fd()),
        ]);
        self.add_arguments(&["-device", &format!("{model},netdev=net,mac={mac},romfile=")]);
    }

    /// Passes `file` to QEMU and returns its path. Image files are held open, so an operator may
    /// replace them while a VM is suspended.
    fn inherit_file(&mut self, file: File) -> String {
        let path = get_fd_path(&file);
        self.inherited_fds.push(file.into());
        path
    }

    fn create_overlay_disk(
        &mut self,
        spec: &VmSpec,
        base: &str,
        launcher: &dyn ProcessLauncher,
    ) -> Result<String, Error> {
        let (base, mut magic) = (open_image_file(base)?, [0; 4]);
        let is_qcow2 = base.read_exact_at(&mut magic, 0).is_ok() && magic == QCOW2_MAGIC;
        let to_error = || Error::wrap_io(format!("cannot create a disk in {}", spec.dir.display()));
        let disk = tempfile::tempfile_in(spec.dir).map_err(to_error())?;
        fchown(&disk, Some(spec.owner_uid), None).map_err(to_error())?;

        let mut create_command = Self::default();
        create_command.add_arguments(&[
            &spec.config.qemu_img,
            "create",
            "-q",
            "-f",
            "qcow2",
            "-b",
            &get_fd_path(&base),
        ]);
        create_command.add_arguments(&[
            "-F",
            if is_qcow2 { "qcow2" } else { "raw" },
            &get_fd_path(&disk),
        ]);
        let qemu_img = RunningProcess::spawn(
            launcher,
            &create_command.arguments,
            &[base.as_fd(), disk.as_fd()],
        )?;
        qemu_img.wait_for_exit(QEMU_TIMEOUT);
        match qemu_img.kill_and_wait() {
            (ExitReason::Exited(0), _) => {
                self.inherit_file(base);
                Ok(self.inherit_file(disk))
            }
            (_, description) => {
                Err(Error::Program("qemu-img".into(), format!("the process {description}")))
            }
        }
    }
}

fn open_image_file(path: &str) -> Result<File, Error> {
    File::open(path).map_err(Error::wrap_io(format_args!("cannot read {path}")))
}
