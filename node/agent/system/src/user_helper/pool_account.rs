//! Removes the processes, IPC objects and files of the pool account that the helper has become.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, ptr, thread};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{AccessFlags, Pid, access, getresuid};

use super::message::TransferError;
use super::owned_files::{OwnedFileRemover, get_file_id};
use super::results::ignore_not_found;
use crate::account::Account;
use crate::hardware::SHARED_MEMORY_DIR;

/// The directories that every user can write.
const TEMPORARY_DIRECTORIES: [&str; 5] =
    ["/tmp", "/var/tmp", SHARED_MEMORY_DIR, "/dev/mqueue", "/run/lock"];
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Cleans `account`. Of the `directories` only the account's own entries are examined.
pub(super) fn clean_pool_account(
    account: &Account,
    directories: &[PathBuf],
) -> Result<(), TransferError> {
    let to_error = |action| move |error| TransferError::Permanent(format!("{action}: {error}"));
    // With any other uid, the kill would reach processes that are not the account's.
    let has_switched = getresuid().is_ok_and(|uids| {
        [uids.real, uids.effective, uids.saved].iter().all(|uid| uid.as_raw() == account.uid)
    });
    if !has_switched || !account.needs_credential_switch || account.uid == 0 {
        let cause = format!("the helper has not switched from root to {}", account.name);
        return Err(TransferError::Permanent(cause));
    }
    kill_processes(account.uid).map_err(to_error("cannot kill the account's processes"))?;
    remove_ipc_objects(account.uid).map_err(to_error("cannot remove a System V IPC object"))?;
    clear_keyrings();

    let home = fs::symlink_metadata(&account.home).ok();
    let mut remover = OwnedFileRemover {
        uid: account.uid,
        skipped_directory: home.as_ref().map(get_file_id),
        searches_foreign_directories: false,
        rejects_foreign_files: false,
    };
    for directory in directories {
        remover.remove_files(directory).map_err(TransferError::with_path_context(directory))?;
    }
    remover.searches_foreign_directories = true;
    for directory in TEMPORARY_DIRECTORIES.map(Path::new) {
        // The symbolic links in these paths are the system's, such as /var/tmp -> /tmp.
        let resolved = directory.canonicalize();
        let result = resolved.and_then(|resolved| remover.remove_files(&resolved));
        let result = result.or_else(|error| if directory.exists() { Err(error) } else { Ok(()) });
        result.map_err(TransferError::with_path_context(directory))?;
    }
    empty_home(account, remover).map_err(TransferError::with_path_context(&account.home))
}

fn empty_home(account: &Account, remover: OwnedFileRemover) -> io::Result<()> {
    let home = match fs::symlink_metadata(&account.home) {
        Ok(home) => home,
        Err(error) => return ignore_not_found(error),
    };
    if home.is_symlink() {
        return Err(io::Error::other("the home directory is a symbolic link"));
    }
    if home.uid() == account.uid {
        // Another user's file, such as a login profile, would affect the next holder's jobs.
        OwnedFileRemover { rejects_foreign_files: true, ..remover }.remove_files(&account.home)
    } else if access(&account.home, AccessFlags::W_OK).is_ok() {
        remover.remove_files(&account.home)
    } else {
        Ok(())
    }
}

/// Kills every other process of `uid`, and waits until all have exited.
fn kill_processes(uid: u32) -> io::Result<()> {
    let deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        // One call signals every process that the uid may signal, so none can escape by forking.
        match kill(Pid::from_raw(-1), Signal::SIGKILL) {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(errno) => return Err(errno.into()),
        }
        match find_live_process(uid)? {
            None => return Ok(()),
            Some(_) if Instant::now() < deadline => thread::sleep(EXIT_POLL_INTERVAL),
            Some(pid) => return Err(io::Error::other(format!("process {pid} does not exit"))),
        }
    }
}

/// Returns the pid of another process whose real uid is `uid` and that is not a zombie.
fn find_live_process(uid: u32) -> io::Result<Option<u32>> {
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        let pid = entry.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
        // The read fails if the process has exited.
        if let Some(pid) = pid.filter(|pid| *pid != std::process::id())
            && let Ok(status) = fs::read(entry.path().join("status"))
        {
            let status = String::from_utf8_lossy(&status);
            let get_field = |key| {
                status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()
            };
            if get_field("Uid:") == Some(&uid.to_string()) && get_field("State:") != Some("Z") {
                return Ok(Some(pid));
            }
        }
    }
    Ok(None)
}

/// Removes the System V IPC objects that `uid` owns or created. A creator keeps the owner's rights.
fn remove_ipc_objects(uid: u32) -> io::Result<()> {
    let uid = uid.to_string();
    for kind in ["shm", "msg", "sem"] {
        let table = match fs::read_to_string(Path::new("/proc/sysvipc").join(kind)) {
            Ok(table) => table,
            Err(error) => return ignore_not_found(error),
        };
        let mut rows = table.lines().map(str::split_whitespace);
        let Some(header) = rows.next() else { continue };
        for mut row in rows {
            let mut cells = header.clone().zip(row.clone());
            if cells.any(|(column, value)| ["uid", "cuid"].contains(&column) && value == uid) {
                let id = row.nth(1).and_then(|id| id.parse().ok());
                remove_ipc_object(kind, id.ok_or(io::ErrorKind::InvalidData)?)?;
            }
        }
    }
    Ok(())
}

fn remove_ipc_object(kind: &str, id: i32) -> io::Result<()> {
    // SAFETY: `IPC_RMID` dereferences no pointer.
    let code = unsafe {
        match kind {
            "shm" => libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()),
            "msg" => libc::msgctl(id, libc::IPC_RMID, ptr::null_mut()),
            _ => libc::semctl(id, 0, libc::IPC_RMID),
        }
    };
    match Errno::result(code) {
        // The object was removed concurrently.
        Ok(_) | Err(Errno::EINVAL | Errno::EIDRM) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Clears the kernel keyrings that outlive the account's processes. A call fails if the kernel or a
/// seccomp filter provides no keyrings, in which case jobs have none either.
fn clear_keyrings() {
    // SAFETY: these operations take no pointer.
    unsafe {
        let (operation, own_uid) = (libc::KEYCTL_GET_PERSISTENT, -1);
        let persistent =
            libc::syscall(libc::SYS_keyctl, operation, own_uid, libc::KEY_SPEC_PROCESS_KEYRING);
        let keyrings = [libc::KEY_SPEC_USER_KEYRING, libc::KEY_SPEC_USER_SESSION_KEYRING];
        let persistent = i32::try_from(persistent).ok().filter(|serial| *serial > 0);
        for keyring in keyrings.into_iter().chain(persistent) {
            libc::syscall(libc::SYS_keyctl, libc::KEYCTL_CLEAR, keyring);
        }
    }
}
