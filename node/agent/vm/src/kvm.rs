//! Checks whether KVM is usable, by running code on it.
//!
//! Opening `/dev/kvm` is not sufficient. Under some nested virtualization, KVM starts a guest but
//! emulates each instruction, too slowly for any system to boot.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use hansa_model::ExitReason;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::ProcessLauncher;
use crate::process::{RunningProcess, get_fd_path};

pub const KVM_DEVICE: &str = "/dev/kvm";
/// A CPU running natively executes `LOOP_ITERATIONS` iterations in tens of milliseconds.
const LOOP_ITERATIONS: u32 = 50_000_000;
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// The offset of the x86 reset vector, 16 bytes before the end of the 64 KiB firmware image.
const RESET_VECTOR: u64 = 0xfff0;
/// QEMU exits with twice the value that is written to its `isa-debug-exit` device, plus one.
const EXIT_VALUE: u8 = 0x10;

pub fn probe_kvm(launcher: &dyn ProcessLauncher, qemu: &str) -> bool {
    let [a, b, c, d] = LOOP_ITERATIONS.to_le_bytes();
    let program: [&[u8]; 6] = [
        &[0x66, 0xb9, a, b, c, d], // mov ecx, LOOP_ITERATIONS
        &[0x66, 0x49],             // dec ecx
        &[0x75, 0xfc],             // jnz to the previous instruction
        &[0xb0, EXIT_VALUE],       // mov al, EXIT_VALUE
        &[0xe6, 0xf4],             // out 0xf4, al
        &[0xf4, 0xf4],             // hlt
    ];
    let run = || {
        let firmware = File::from(memfd_create("firmware", MFdFlags::MFD_CLOEXEC).ok()?);
        firmware.write_all_at(&program.concat(), RESET_VECTOR).ok()?;
        let options = "-accel kvm -cpu host -m 16 -nodefaults -no-user-config -display none \
                       -device isa-debug-exit,iobase=0xf4 -bios";
        let path = get_fd_path(&firmware);
        let arguments = [qemu].into_iter().chain(options.split(' ')).chain([path.as_str()]);
        let arguments: Vec<OsString> = arguments.map(Into::into).collect();
        let qemu = RunningProcess::spawn(launcher, &arguments, &[firmware.as_fd()]).ok()?;
        qemu.wait_for_exit(PROBE_TIMEOUT).then(|| qemu.kill_and_wait().0)
    };
    run() == Some(ExitReason::Exited(2 * EXIT_VALUE + 1))
}
