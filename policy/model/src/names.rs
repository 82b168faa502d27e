//! Validated name types. They are checked on construction and are then safe in paths, logs and
//! tables.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_NAME_BYTES;
use crate::{ReservationNumber, Text, ValueError};

fn validate_name(kind: &'static str, text: &str) -> Result<(), ValueError> {
    let is_word_character = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if !text.starts_with(is_word_character)
        || !text.chars().all(|c| is_word_character(c) || "-.".contains(c))
    {
        let cause = "use letters, digits, '_', '-' and '.', and do not start with '-' or '.'";
        return Err(ValueError::new(kind, text, cause));
    }
    if text.len() > MAX_NAME_BYTES {
        return Err(ValueError::new(
            kind,
            text,
            format!("the limit is {MAX_NAME_BYTES} characters"),
        ));
    }
    Ok(())
}

macro_rules! define_name_type {
    ($(#[$doc:meta])* $name:ident, $kind:literal) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "Text")]
        pub struct $name(Text);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<Text> for $name {
            type Error = ValueError;

            fn try_from(text: Text) -> Result<Self, ValueError> {
                validate_name($kind, &text).map(|()| Self(text))
            }
        }

        impl FromStr for $name {
            type Err = ValueError;

            fn from_str(text: &str) -> Result<Self, ValueError> {
                Text::new(text).try_into()
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

define_name_type!(SiteName, "site name");
define_name_type!(NodeName, "node name");
define_name_type!(QueueName, "queue name");
define_name_type!(
    /// An account name at one site. [`UserId`](crate::UserId) identifies a user grid-wide.
    UserName,
    "user name"
);
define_name_type!(GroupName, "group name");
define_name_type!(ProjectName, "project name");
define_name_type!(ImageName, "image name");

pub type QueueSet = BTreeSet<QueueName>;

/// Joins the names in `queues` with `separator`.
pub fn join_queue_names(queues: &QueueSet, separator: &str) -> String {
    queues.iter().map(QueueName::as_str).collect::<Vec<_>>().join(separator)
}

impl UserName {
    /// Returns the name under which the audit log lists the server's own actions.
    pub fn new_server_name() -> Self {
        Self("_server".into())
    }
}

impl QueueName {
    /// Returns the queue name of advance reservation `number`.
    pub fn from_reservation_number(number: ReservationNumber) -> Self {
        Self(format!("R{number}").into())
    }

    /// Returns the advance reservation number, if the name has the form `R<number>`.
    pub fn to_reservation_number(&self) -> Option<ReservationNumber> {
        self.0.strip_prefix('R')?.parse().ok()
    }
}
