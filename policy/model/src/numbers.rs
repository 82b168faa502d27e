//! Sequence numbers that a site assigns to jobs, reservations, web tokens and replicas.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Defines a `u64` newtype that is serialized, parsed and formatted as the bare number.
macro_rules! define_number_type {
    ($(#[$attribute:meta])* $name:ident) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, formatter)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, formatter)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, ParseIntError> {
                text.parse().map(Self)
            }
        }

        impl From<$name> for u64 {
            fn from(number: $name) -> Self {
                number.0
            }
        }
    };
}

define_number_type!(
    /// Identifies a job or an array at its origin site. The default is [`Self::MIN`].
    #[derive(Default)]
    JobNumber
);
define_number_type!(
    /// Identifies an advance reservation or a virtual cluster at its site. Reservations and jobs
    /// are numbered from one sequence.
    ReservationNumber
);
define_number_type!(
    /// Identifies a web token at its site.
    TokenNumber
);
define_number_type!(
    /// Identifies a replica of a site. It is never reused within an epoch, so that a replica that
    /// lost its storage cannot vote twice.
    ReplicaId
);

impl JobNumber {
    /// The lower bound for ranges. It is never assigned to a job.
    pub const MIN: Self = Self(0);
    pub const FIRST: Self = Self(1);
    pub const MAX: Self = Self(u64::MAX);

    /// Returns the following number, saturating at [`Self::MAX`].
    pub const fn next(self) -> Self {
        self.saturating_add(1)
    }

    pub const fn saturating_add(self, count: u64) -> Self {
        Self(self.0.saturating_add(count))
    }

    /// Returns the preceding number, saturating at [`Self::MIN`].
    pub const fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    pub const fn abs_diff(self, other: Self) -> u64 {
        self.0.abs_diff(other.0)
    }

    /// Returns the reservation number at the same index of the shared sequence.
    pub const fn to_reservation_number(self) -> ReservationNumber {
        ReservationNumber(self.0)
    }
}

impl ReservationNumber {
    /// Returns the number of the job that runs VM `vm_number` (from 1) of this virtual cluster. The
    /// jobs are submitted directly after the reservation.
    pub fn get_vm_job_number(self, vm_number: u32) -> JobNumber {
        JobNumber(self.0).saturating_add(vm_number.into())
    }

    /// The inverse of [`Self::get_vm_job_number`]. Returns `None` if `job` is out of range.
    pub fn get_vm_number(self, job: JobNumber) -> Option<u32> {
        job.0.checked_sub(self.0)?.try_into().ok()
    }
}

impl TokenNumber {
    pub const FIRST: Self = Self(1);

    /// Returns the following number, saturating at `u64::MAX`.
    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl ReplicaId {
    /// Raft's value for no leader or no vote.
    pub const NONE: Self = Self(0);
    pub const FIRST: Self = Self(1);

    /// Returns the following id, saturating at `u64::MAX`.
    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn number_is_formatted_and_parsed_as_bare_integer() {
        let number: JobNumber = "12".parse().unwrap();
        assert_eq!(format!("{number} {number:?} {number:>4}"), "12 12   12");
        assert!("-1".parse::<JobNumber>().is_err());
    }
}
