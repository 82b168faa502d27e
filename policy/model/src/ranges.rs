//! A set of integers stored as ranges, so that a million consecutive pending tasks use one entry.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeSet {
    /// Maps each range's start to its exclusive end. Ranges are disjoint and not adjacent.
    ranges: BTreeMap<u64, u64>,
    len: u64,
}

impl RangeSet {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn first(&self) -> Option<u64> {
        self.ranges.keys().next().copied()
    }

    pub fn contains(&self, value: u64) -> bool {
        self.find_containing_range(value).is_some()
    }

    /// Returns whether `value` was newly inserted.
    pub fn insert(&mut self, value: u64) -> bool {
        let Some(next) = value.checked_add(1).filter(|_| !self.contains(value)) else {
            return false;
        };
        let end = self.ranges.remove(&next).unwrap_or(next);
        let previous_range =
            value.checked_sub(1).and_then(|previous| self.find_containing_range(previous));
        self.ranges.insert(previous_range.map_or(value, |range| range.start), end);
        self.len += 1;
        true
    }

    /// Returns whether `value` was present.
    pub fn remove(&mut self, value: u64) -> bool {
        let Some(range) = self.find_containing_range(value) else { return false };
        self.ranges.remove(&range.start);
        for remainder in [range.start..value, value + 1..range.end] {
            if !remainder.is_empty() {
                self.ranges.insert(remainder.start, remainder.end);
            }
        }
        self.len -= 1;
        true
    }

    fn find_containing_range(&self, value: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.ranges.range(..=value).next_back()?;
        (value < end).then_some(start..end)
    }
}

impl From<Range<u64>> for RangeSet {
    fn from(range: Range<u64>) -> Self {
        if range.is_empty() {
            return Self::default();
        }
        Self { ranges: [(range.start, range.end)].into(), len: range.end - range.start }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use hansa_property::{any, check_property, prop};

    use super::*;

    #[test]
    fn range_set_matches_btree_set_and_merges_adjacent_ranges() {
        check_property(
            50,
            prop::collection::vec((any::<bool>(), 0..40_u64), ..200),
            |operations| {
                let (mut ranges, mut set) =
                    (RangeSet::from(10..20), (10..20).collect::<BTreeSet<u64>>());
                for (is_insert, value) in operations {
                    if is_insert {
                        assert_eq!(ranges.insert(value), set.insert(value));
                    } else {
                        assert_eq!(ranges.remove(value), set.remove(&value));
                    }
                    assert_eq!(
                        (ranges.len(), ranges.first()),
                        (set.len() as u64, set.first().copied())
                    );
                }
                for value in 0..40 {
                    ranges.insert(value);
                }
                assert_eq!(ranges, RangeSet::from(0..40));
            },
        );
    }
}
