//! Layer-2 networks for VMs: an operator's bridge, or a private VXLAN segment.
//!
//! A segment's bridge, tunnel and taps are in an unnamed network namespace with no process. Guests
//! therefore cannot reach their host through it, and it is destroyed with the last VM.

use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::{io, thread};

use hansa_model::policy::GlobPattern;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, setns, unshare};

use crate::Error;

const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The Ethernet MTU of 1500 minus VXLAN's 50 bytes of headers.
const VXLAN_MTU: u16 = 1450;

nix::ioctl_readwrite_bad!(set_interface, libc::TUNSETIFF, libc::ifreq);

/// This host's part of one VXLAN segment.
pub struct VxlanSegment {
    namespace: File,
}

/// A VM's tap device on a bridge. The device is removed on drop.
pub struct Tap {
    device: File,
    segment: Option<Arc<VxlanSegment>>,
}

impl VxlanSegment {
    /// Creates the segment `vni`. Frames for unknown and broadcast addresses go to each of `peers`.
    pub fn new(vni: u32, port: u16, local: Ipv4Addr, peers: &[Ipv4Addr]) -> Result<Self, Error> {
        let namespace = run_on_new_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)
                .map_err(Error::wrap_io("cannot create a network namespace"))?;
            File::open("/proc/thread-self/ns/net")
                .map_err(Error::wrap_io("cannot open the network namespace"))
        })?;
        // A tunnel created from the host's namespace keeps its socket in that namespace.
        let namespace_path = format!("/proc/{}/fd/{}", process::id(), namespace.as_raw_fd());
        run_ip_commands(&format!(
            "link add tunnel netns {namespace_path} type vxlan id {vni} local {local} dstport {port}"
        ))?;
        let segment = Self { namespace };
        segment.run_in_namespace(|| {
            run_ip_commands(
                "link add switch up type bridge mcast_snooping 0\nlink set tunnel master switch up",
            )?;
            let remote_peers = peers.iter().filter(|peer| **peer != local);
            let fdb_commands = remote_peers
                .map(|peer| format!("fdb append 00:00:00:00:00:00 dev tunnel dst {peer}\n"));
            run_batch("bridge", &fdb_commands.collect::<String>())
        })?;
        Ok(segment)
    }

    pub fn create_tap(self: &Arc<Self>) -> Result<Tap, Error> {
        Ok(Tap {
            segment: Some(self.clone()),
            ..self.run_in_namespace(|| Tap::create_on_bridge("switch"))?
        })
    }

    fn run_in_namespace<T: Send>(
        &self,
        operation: impl FnOnce() -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        run_on_new_thread(|| {
            let entered = setns(&self.namespace, CloneFlags::CLONE_NEWNET);
            entered
                .map_err(Error::wrap_io("cannot enter a network namespace"))
                .and_then(|()| operation())
        })
    }
}

/// Runs `operation` on a new thread, because a network namespace applies per thread and to the
/// processes that it spawns.
fn run_on_new_thread<T: Send>(
    operation: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, operation);
        let result = worker.map_err(Error::wrap_io("cannot start a thread"))?.join();
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Tap {
    pub fn create_on_bridge(bridge: &str) -> Result<Self, Error> {
        let device = File::options().read(true).write(true).open("/dev/net/tun");
        let device = device.map_err(Error::wrap_io("cannot open /dev/net/tun"))?;
        // SAFETY: `ifreq` is plain data, for which all zeros is valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (destination, source) in request.ifr_name.iter_mut().zip(b"hansa%d") {
            *destination = *source as _;
        }
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
        // SAFETY: the `TUNSETIFF` ioctl takes an `ifreq`, and writes the device's name into it.
        unsafe { set_interface(device.as_raw_fd(), &mut request) }
            .map_err(Error::wrap_io("cannot create a tap device"))?;
        let name: String = request
            .ifr_name
            .iter()
            .take_while(|byte| **byte != 0)
            .map(|byte| *byte as u8 as char)
            .collect();
        run_ip_commands(&format!("link set dev {name} master {bridge} up"))?;
        Ok(Self { device, segment: None })
    }

    pub(crate) fn get_mtu(&self) -> Option<u16> {
        self.segment.as_ref().map(|_| VXLAN_MTU)
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

pub fn has_interface(name: &str) -> bool {
    if_nametoindex(name).is_ok()
}

/// Returns this host's first non-loopback IPv4 address on an interface that matches `interfaces`.
pub fn find_interface_address(interfaces: &[GlobPattern]) -> Option<Ipv4Addr> {
    let matching = getifaddrs()
        .ok()?
        .filter(|entry| GlobPattern::matches_any(interfaces, &entry.interface_name));
    matching
        .filter_map(|entry| Some(entry.address?.as_sockaddr_in()?.ip()))
        .find(|address| !address.is_loopback())
}

/// Runs `ip` once per line, because BusyBox's `ip`, which a guest may have, has no batch mode.
pub fn run_ip_commands(lines: &str) -> Result<(), Error> {
    lines.lines().try_for_each(|line| run_program("ip", &Vec::from_iter(line.split(' ')), ""))
}

fn run_batch(program: &str, lines: &str) -> Result<(), Error> {
    run_program(program, &["-batch", "-"], lines)
}

fn run_program(program: &str, arguments: &[&str], input: &str) -> Result<(), Error> {
    let start = || {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("PATH", SEARCH_PATH);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        // A write error is ignored: if the program exits early, its stderr gives the reason.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    };
    let output =
        start().map_err(Error::wrap_io::<io::Error>(format_args!("cannot run {program}")))?;
    if output.status.success() {
        return Ok(());
    }
    let error_output =
        String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    Err(Error::Program(format!("`{program} {}`", arguments.join(" ")), error_output))
}
