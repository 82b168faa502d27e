//! Format versions, and the serde attributes that say which version added a field or a variant.

use std::cell::Cell;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// The format version of all stored and sent data. All changes in one release share one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version(pub u16);

thread_local! {
    /// The version being encoded or decoded. Serde passes no context to a field's attribute.
    static ACTIVE_VERSION: Cell<Version> = const { Cell::new(Version::CURRENT) };
}

impl Version {
    pub const FIRST: Self = Self(1);
    /// The first version in which an agent enforces the origin's stage-out constraints.
    pub const STAGE_OUT_CONSTRAINTS: Self = Self(2);
    /// The first version in which a site records the queues that it shares with each peer.
    pub const QUEUE_CONSENT: Self = Self(2);
    /// The first version in which a site leases pool accounts, and an agent cleans them.
    pub const POOL_ACCOUNTS: Self = Self(2);
    /// The first version in which an agent checks an account on request.
    pub const ACCOUNT_CHECKS: Self = Self(2);
    /// The first version in which a job may depend on a job of another site.
    pub const REMOTE_DEPENDENCIES: Self = Self(2);
    /// The first version in which a CA can be rotated.
    pub const CA_ROTATION: Self = Self(2);
    /// The newest version that this program reads and writes.
    pub const CURRENT: Self = Self(2);

    /// Iterates from `FIRST` to `CURRENT`.
    pub fn iter_supported() -> impl DoubleEndedIterator<Item = Self> {
        (Self::FIRST.0..=Self::CURRENT.0).map(Self)
    }

    pub fn is_supported(self) -> bool {
        (Self::FIRST..=Self::CURRENT).contains(&self)
    }

    /// Runs `operation` with this version as the active layout for serialization and
    /// deserialization.
    pub fn run_with_version<T>(self, operation: impl FnOnce() -> T) -> T {
        struct VersionGuard(Version);

        impl Drop for VersionGuard {
            fn drop(&mut self) {
                ACTIVE_VERSION.set(self.0);
            }
        }

        let _guard = VersionGuard(ACTIVE_VERSION.replace(self));
        operation()
    }
}

impl Default for Version {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn is_version_active(version: u16) -> bool {
    ACTIVE_VERSION.get() >= Version(version)
}

/// `#[serde(with = "Since::<2>")]` marks a field that version 2 appended to its struct.
///
/// In older versions the field occupies no bytes and decodes as its default. Encoding any other
/// value fails.
pub struct Since<const VERSION: u16>;

impl<const VERSION: u16> Since<VERSION> {
    pub fn serialize<T, S>(value: &T, serializer: S) -> Result<S::Ok, S::Error>
    where
        T: Serialize + Default + PartialEq,
        S: Serializer,
    {
        if !is_version_active(VERSION) && *value == T::default() {
            return serializer.serialize_unit();
        }
        NewVariant::<VERSION>::serialize(value, serializer)
    }

    pub fn deserialize<'de, T, D>(deserializer: D) -> Result<T, D::Error>
    where
        T: Deserialize<'de> + Default,
        D: Deserializer<'de>,
    {
        if is_version_active(VERSION) { T::deserialize(deserializer) } else { Ok(T::default()) }
    }
}

/// Like [`Since`], for a field that older readers do not need: older versions omit it regardless of
/// its value.
///
/// [`encode`](super::encode) always omits the field, so do not use this in stored types.
pub struct Ignorable<const VERSION: u16>;

impl<const VERSION: u16> Ignorable<VERSION> {
    pub fn serialize<T, S>(value: &T, serializer: S) -> Result<S::Ok, S::Error>
    where
        T: Serialize,
        S: Serializer,
    {
        if is_version_active(VERSION) {
            value.serialize(serializer)
        } else {
            serializer.serialize_unit()
        }
    }

    pub fn deserialize<'de, T, D>(deserializer: D) -> Result<T, D::Error>
    where
        T: Deserialize<'de> + Default,
        D: Deserializer<'de>,
    {
        Since::<VERSION>::deserialize(deserializer)
    }
}

/// `#[serde(with = "NewVariant::<2>")]`, on a field of a variant that version 2 appended to its enum.
pub struct NewVariant<const VERSION: u16>;

impl<const VERSION: u16> NewVariant<VERSION> {
    pub fn serialize<T, S>(value: &T, serializer: S) -> Result<S::Ok, S::Error>
    where
        T: Serialize,
        S: Serializer,
    {
        if !is_version_active(VERSION) {
            return Err(ser::Error::custom(NEWER_VALUE_MESSAGE));
        }
        value.serialize(serializer)
    }

    pub fn deserialize<'de, T, D>(deserializer: D) -> Result<T, D::Error>
    where
        T: Deserialize<'de>,
        D: Deserializer<'de>,
    {
        if !is_version_active(VERSION) {
            return Err(de::Error::custom(NEWER_VALUE_MESSAGE));
        }
        T::deserialize(deserializer)
    }
}

/// The message of the serde error for a value that the active version cannot represent.
pub const NEWER_VALUE_MESSAGE: &str = "the value belongs to a newer format version";
