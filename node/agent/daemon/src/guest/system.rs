//! Configures a newly booted guest: hostname, IP address, clock and accounts.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::chown;
use std::path::Path;

use hansa_agent_system::{clock, paths};
use hansa_model::{TimestampMs, UserName};
use hansa_supervisor::guest_protocol::GuestConfig;
use nix::time::{ClockId, clock_settime};
use nix::unistd::{Group, User, sethostname};

use crate::Error;

const FIRST_UID: u32 = 1000;

pub fn configure_system(
    GuestConfig { hostname, cluster_hosts, .. }: &GuestConfig,
) -> Result<(), Error> {
    sethostname(hostname)
        .map_err(|errno| Error::Io("cannot set the host name".into(), errno.into()))?;
    let Some((_, address)) = cluster_hosts.iter().find(|host| host.0 == *hostname) else {
        return Ok(());
    };
    let hosts: String =
        cluster_hosts.iter().map(|(name, address)| format!("\n{address} {name}")).collect();
    append_line("/etc/hosts", &hosts).map_err(Error::wrap_io("/etc/hosts"))?;
    let mut devices = fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let configure_interface = |interface: fs::DirEntry| {
        let interface = interface.file_name().display().to_string();
        hansa_vm::run_ip_commands(&format!(
            "address add {address}/16 dev {interface}\nlink set {interface} up"
        ))
        .map_err(io::Error::other)
    };
    let interface = devices.find(|entry| entry.path().join("device").exists());
    let interface =
        interface.ok_or(io::Error::other("the image has no driver for the VM's network interface"));
    interface
        .and_then(configure_interface)
        .map_err(Error::wrap_io("cannot join the cluster's network"))
}

/// Sets the guest's clock to `now` only if that moves it forward: `now` is slightly stale, and
/// other jobs may be running.
pub fn set_clock(now: TimestampMs) {
    if now > clock::read_clocks().wall {
        let _ = clock_settime(ClockId::CLOCK_REALTIME, clock::to_timespec(now));
    }
}

/// Adds the account if it is missing. No files are shared with the host, so the uid and gid need
/// not match the host's.
pub fn add_account(name: &UserName) -> io::Result<()> {
    if User::from_name(name.as_str())?.is_some() {
        return Ok(());
    }
    let is_free = |id: &u32| {
        matches!(
            (User::from_uid((*id).into()), Group::from_gid((*id).into())),
            (Ok(None), Ok(None))
        )
    };
    let id =
        (FIRST_UID..60_000).find(is_free).ok_or(io::Error::other("no unused uid below 60000"))?;
    let home = Path::new("/home").join(name.as_str());
    paths::create_dir_with_mode(Path::new("/home"), 0o755)?;
    paths::create_dir_with_mode(&home, 0o700)?;
    chown(&home, Some(id), Some(id))?;
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    append_line("/etc/group", &format!("{name}:x:{id}:"))?;
    append_line("/etc/passwd", &format!("{name}:*:{id}:{id}::{}:{shell}", home.display()))
}

fn append_line(path: &str, line: &str) -> io::Result<()> {
    File::options().create(true).append(true).open(path)?.write_all(format!("{line}\n").as_bytes())
}
