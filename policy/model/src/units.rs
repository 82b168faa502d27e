//! Byte sizes, and the deserialization of quantities in a policy file.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::ValueError;

/// A number of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ByteSize(pub u64);

const UNITS: [&str; 6] = ["b", "kb", "mb", "gb", "tb", "pb"];

impl ByteSize {
    pub const ZERO: Self = Self(0);

    pub const fn from_mib(mebibytes: u64) -> Self {
        Self(mebibytes.saturating_mul(1 << 20))
    }

    pub const fn saturating_mul(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

/// Parses PBS sizes: an integer, an optional prefix from `k m g t p`, then `b` or `w` (8-byte
/// words).
impl FromStr for ByteSize {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let build_error = |cause| ValueError::new("size", text, cause);
        let hint = "expected an integer followed by one of b, kb, mb, gb, tb or pb";
        let lower = text.trim().to_ascii_lowercase();
        let (count, unit) = lower.split_at(lower.bytes().take_while(u8::is_ascii_digit).count());
        let unit = unit.trim_start();
        let (prefix, unit_bytes) = match unit.strip_suffix('w') {
            Some(prefix) => (prefix, 8),
            None => (unit.strip_suffix('b').unwrap_or(unit), 1),
        };
        let power = UNITS.iter().position(|unit| unit.strip_suffix('b') == Some(prefix));
        let scale = unit_bytes << (10 * power.ok_or_else(|| build_error(hint))?);
        let count: u64 = count.parse().map_err(|_| build_error(hint))?;
        count
            .checked_mul(scale)
            .map(Self)
            .ok_or_else(|| build_error("the size exceeds the 64-bit range"))
    }
}

/// Formats with the largest unit that represents the size exactly.
impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() as usize / 10).min(5) };
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power])
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_quantity(deserializer, Self, "a size such as \"4gb\"")
    }
}

/// Deserializes a quantity from a raw integer in binary formats, or from its text form in TOML.
pub(crate) fn deserialize_quantity<'de, D, T>(
    deserializer: D,
    from_raw: fn(u64) -> T,
    expected: &'static str,
) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = ValueError>,
{
    struct QuantityVisitor<T>(&'static str, PhantomData<T>);

    impl<T: FromStr<Err = ValueError>> Visitor<'_> for QuantityVisitor<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }

        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    if deserializer.is_human_readable() {
        deserializer.deserialize_any(QuantityVisitor(expected, PhantomData))
    } else {
        u64::deserialize(deserializer).map(from_raw)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_parses_and_formats_with_largest_exact_unit() {
        for (text, expected) in
            [("4GB", "4gb"), ("2048kB", "2mb"), ("40G", "40gb"), ("100", "100b"), ("1kw", "8kb")]
        {
            assert_eq!(text.parse::<ByteSize>().unwrap().to_string(), expected);
        }
        for invalid in ["", "GB", "4xb", "1.5gb", "4GiB", "-1", "99999999pb"] {
            assert!(invalid.parse::<ByteSize>().is_err(), "{invalid}");
        }
    }
}
