//! Determines from the shadow database whether an account is locked or has expired.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::{fs, ptr};

use hansa_model::{TimestampMs, UserName};
use nix::errno::Errno;

use crate::account::{AccountError, CACHE_TTL};
use crate::clock;
use crate::lock::LockExt;

const SHADOW_PATH: &str = "/etc/shadow";
const ENTRY_BUFFER_BYTES: usize = 16 << 10;
const MILLISECONDS_PER_DAY: i64 = 86_400_000;
/// The length of a DES hash, the shortest that crypt(3) produces.
const MIN_HASH_LENGTH: usize = 13;

/// The reason that an account may not run jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DisabledReason {
    #[error("is locked")]
    Locked,
    #[error("has expired")]
    Expired,
    #[error("has expired, since its password's inactivity period has passed")]
    Inactive,
}

/// The fields of shadow(5) that disable an account. Dates are days since 1970, and -1 means unset.
struct ShadowEntry<'a> {
    password: &'a [u8],
    last_change_day: i64,
    max_password_days: i64,
    inactivity_days: i64,
    expiry_day: i64,
}

impl ShadowEntry<'_> {
    fn find_disabled_reason(&self, today: i64) -> Option<DisabledReason> {
        // `!`, `!!`, `*` and `!*` mean that the account has no password, which is not a lock.
        let lock_length = self.password.iter().take_while(|byte| **byte == b'!').count();
        let hash = &self.password[lock_length..];
        let has_hash = hash.starts_with(b"$") || hash.len() >= MIN_HASH_LENGTH;
        let periods = [self.max_password_days, self.inactivity_days];
        let is_inactive = self.last_change_day > 0
            && periods.iter().all(|days| *days >= 0)
            && today > periods.into_iter().fold(self.last_change_day, i64::saturating_add);
        if has_hash && lock_length > 0 {
            Some(DisabledReason::Locked)
        } else if (0..=today).contains(&self.expiry_day) {
            Some(DisabledReason::Expired)
        } else {
            (has_hash && is_inactive).then_some(DisabledReason::Inactive)
        }
    }
}

fn look_up_disabled_reason(name: &UserName) -> Result<Option<DisabledReason>, Errno> {
    let c_name = CString::new(name.as_str()).map_err(|_| Errno::EINVAL)?;
    let (mut storage, mut found) = (MaybeUninit::<libc::spwd>::uninit(), ptr::null_mut());
    let mut buffer = vec![0; ENTRY_BUFFER_BYTES];
    // SAFETY: each pointer is valid for the call, and `buffer` is passed with its length.
    let code = unsafe {
        let (entry, strings) = (storage.as_mut_ptr(), buffer.as_mut_ptr());
        libc::getspnam_r(c_name.as_ptr(), entry, strings, buffer.len(), &raw mut found)
    };
    // SAFETY: `found` is null, or points to `storage`, which the call has initialized.
    let Some(entry) = (unsafe { found.as_ref() }) else {
        return match code {
            // The account has no shadow entry, or the agent is not root.
            0 | libc::ENOENT | libc::ESRCH | libc::EACCES | libc::EPERM => Ok(None),
            _ => Err(Errno::from_raw(code)),
        };
    };
    let password = if entry.sp_pwdp.is_null() {
        c""
    } else {
        // SAFETY: the field points to a NUL-terminated string in `buffer`.
        unsafe { CStr::from_ptr(entry.sp_pwdp) }
    };
    let entry = ShadowEntry {
        password: password.to_bytes(),
        last_change_day: entry.sp_lstchg,
        max_password_days: entry.sp_max,
        inactivity_days: entry.sp_inact,
        expiry_day: entry.sp_expire,
    };
    Ok(entry.find_disabled_reason(clock::read_clocks().wall.0 / MILLISECONDS_PER_DAY))
}

/// The inode, and the ctime in seconds and nanoseconds, of `SHADOW_PATH`.
type ShadowStamp = Option<(u64, i64, i64)>;

/// The accounts that were found enabled. An entry is valid until it expires or `SHADOW_PATH`
/// changes, so that a local lock applies to the next launch.
#[derive(Debug, Default)]
pub(crate) struct ShadowCache(Mutex<HashMap<UserName, (TimestampMs, ShadowStamp)>>);

impl ShadowCache {
    pub fn check_enabled(&self, name: &UserName) -> Result<(), AccountError> {
        let metadata = fs::metadata(SHADOW_PATH).ok();
        let stamp = metadata.map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
        let (cached, now) =
            (self.0.lock_ignoring_poison().get(name).copied(), clock::read_monotonic());
        if cached.is_some_and(|(expiry, cached_stamp)| now < expiry && cached_stamp == stamp) {
            return Ok(());
        }
        match look_up_disabled_reason(name) {
            Err(errno) => Err(AccountError::Lookup(name.clone(), errno)),
            Ok(Some(reason)) => Err(AccountError::Disabled(name.clone(), reason)),
            Ok(None) => {
                self.0.lock_ignoring_poison().insert(name.clone(), (now + CACHE_TTL, stamp));
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DisabledReason::{Expired, Inactive, Locked};
    use super::*;

    const TODAY: i64 = 20_000;

    fn create_entry(password: &str) -> ShadowEntry<'_> {
        ShadowEntry {
            password: password.as_bytes(),
            last_change_day: TODAY - 100,
            max_password_days: 90,
            inactivity_days: -1,
            expiry_day: -1,
        }
    }

    #[test]
    fn only_exclamation_mark_before_hash_is_lock() {
        for password in ["", "!", "!!", "*", "!*", "x", "!locked", "$y$j9T$a$b", "abJnggxhB/yWI"] {
            assert_eq!(create_entry(password).find_disabled_reason(TODAY), None, "{password}");
        }
        for password in ["!$y$j9T$a$b", "!!$6$a$b", "!abJnggxhB/yWI"] {
            assert_eq!(create_entry(password).find_disabled_reason(TODAY), Some(Locked));
        }
    }

    #[test]
    fn account_expires_on_expiry_day() {
        let cases = [(0, Some(Expired)), (TODAY, Some(Expired)), (TODAY + 1, None), (-1, None)];
        for (expiry_day, expected) in cases {
            let entry = ShadowEntry { expiry_day, ..create_entry("!") };
            assert_eq!(entry.find_disabled_reason(TODAY), expected, "{expiry_day}");
        }
    }

    #[test]
    fn inactivity_period_applies_only_to_account_with_password() {
        let cases = [("$6$a$b", 9, Some(Inactive)), ("$6$a$b", 10, None), ("!", 9, None)];
        for (password, inactivity_days, expected) in cases {
            let entry = ShadowEntry { inactivity_days, ..create_entry(password) };
            assert_eq!(entry.find_disabled_reason(TODAY), expected, "{password} {inactivity_days}");
        }
    }
}
