//! Denies access to character devices in a v2 cgroup, which requires a BPF program.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::errno::Errno;

// The following constants are from <linux/bpf.h>.
const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const CGROUP_DEVICE: u32 = 6;
const ALLOW_MULTI: u32 = 2;
const DEVICE_CHAR: i32 = 2;

#[repr(C)]
struct BpfInstruction {
    code: u8,
    /// The source register in the high nibble, the destination register in the low.
    registers: u8,
    offset: i16,
    value: i32,
}

/// Builds a program that reads three words (access and device type, major, minor) and returns 1 to
/// allow access.
fn build_program(major: u32, minors: &[u32]) -> Vec<BpfInstruction> {
    let build_instruction =
        |code, registers, offset, value| BpfInstruction { code, registers, offset, value };
    let load_word = |word: i16| build_instruction(0x61, 0x12, 4 * word, 0);
    let skip_if_not_equal = |value, count| build_instruction(0x55, 0x02, count, value);
    let return_access = |is_allowed: bool| {
        [build_instruction(0xb7, 0x00, 0, is_allowed.into()), build_instruction(0x95, 0x00, 0, 0)]
    };

    let mut program = vec![
        load_word(0),
        build_instruction(0x57, 0x02, 0, 0xffff),
        build_instruction(0x15, 0x02, 2, DEVICE_CHAR),
    ];
    program.extend(return_access(true));
    for minor in minors {
        program.extend([
            load_word(1),
            skip_if_not_equal(major as i32, 4),
            load_word(2),
            skip_if_not_equal(*minor as i32, 2),
        ]);
        program.extend(return_access(false));
    }
    program.extend(return_access(true));
    program
}

fn call_bpf<T>(command: u32, attributes: &T) -> io::Result<RawFd> {
    // SAFETY: the kernel reads no more than the given size, and treats the remaining fields as
    // zero.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    Ok(Errno::result(result)? as RawFd)
}

fn load_program(major: u32, minors: &[u32]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct ProgLoadAttributes {
        kind: u32,
        length: u32,
        program: u64,
        license: u64,
    }
    let program = build_program(major, minors);
    let attributes = ProgLoadAttributes {
        kind: PROG_TYPE_CGROUP_DEVICE,
        length: program.len() as u32,
        program: program.as_ptr() as u64,
        license: c"MIT".as_ptr() as u64,
    };
    let program_fd = call_bpf(PROG_LOAD, &attributes)?;
    // SAFETY: the kernel has just opened the descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(program_fd) })
}

/// Whether this process may load a device filter.
pub fn is_available() -> bool {
    load_program(0, &[]).is_ok()
}

/// Attaches a filter that lasts as long as the cgroup and applies in addition to its ancestors'
/// filters.
pub fn deny_devices(cgroup: &Path, major: u32, minors: &[u32]) -> io::Result<()> {
    let (cgroup, program) = (File::open(cgroup)?, load_program(major, minors)?);
    let attributes =
        [cgroup.as_raw_fd() as u32, program.as_raw_fd() as u32, CGROUP_DEVICE, ALLOW_MULTI];
    call_bpf(PROG_ATTACH, &attributes).map(drop)
}
