//! A copy-on-write ordered map, so that a snapshot of a million jobs does not block the leader.
//!
//! Entries are stored in pages. A clone shares all pages, and a write copies only the affected
//! page. A page is a sorted list, which uses half the memory of a tree.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use hansa_model::{ClassId, Digest, JobNumber};
use serde::{Deserialize, Serialize};

pub(crate) trait PageKey: Copy + Ord {
    /// Returns the number of the page that holds this key. The page number must be non-decreasing
    /// in the key.
    fn get_page_number(&self) -> u64;

    /// Estimates the key's index in a page whose first key is `_first`.
    fn estimate_index(&self, _first: &Self) -> usize {
        0
    }
}

impl PageKey for JobNumber {
    fn get_page_number(&self) -> u64 {
        self.0 >> 10
    }

    fn estimate_index(&self, first: &Self) -> usize {
        self.0.saturating_sub(first.0) as usize
    }
}

impl PageKey for Digest {
    fn get_page_number(&self) -> u64 {
        u64::from(u16::from_be_bytes([self.0[0], self.0[1]]) >> 6)
    }
}

impl PageKey for ClassId {
    fn get_page_number(&self) -> u64 {
        self.0.get_page_number()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CowMap<K: PageKey, V>(BTreeMap<u64, Arc<VecDeque<(K, V)>>>);

impl<K: PageKey, V> Default for CowMap<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

fn find_index<K: PageKey, V>(page: &VecDeque<(K, V)>, key: &K) -> Result<usize, usize> {
    let estimate = page.front().map_or(0, |(first, _)| key.estimate_index(first));
    match page.get(estimate) {
        Some((candidate, _)) if candidate == key => Ok(estimate),
        _ => page.binary_search_by(|(other, _)| other.cmp(key)),
    }
}

impl<K: PageKey, V: Clone> CowMap<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        let page = self.0.get(&key.get_page_number())?;
        Some(&page[find_index(page, key).ok()?].1)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let page = self.0.get_mut(&key.get_page_number())?;
        let index = find_index(page, key).ok()?;
        Some(&mut Arc::make_mut(page)[index].1)
    }

    pub fn insert(&mut self, key: K, value: V) {
        let page = Arc::make_mut(self.0.entry(key.get_page_number()).or_default());
        match find_index(page, &key) {
            Ok(index) => page[index].1 = value,
            Err(index) => page.insert(index, (key, value)),
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let page = Arc::make_mut(self.0.get_mut(&key.get_page_number())?);
        let (_, value) = page.remove(find_index(page, key).ok()?)?;
        if page.is_empty() {
            self.0.remove(&key.get_page_number());
        } else if page.len() < page.capacity() / 4 {
            page.shrink_to_fit();
        }
        Some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        self.0.values().flat_map(|page| page.iter())
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }

    pub fn range(&self, keys: RangeInclusive<K>) -> impl DoubleEndedIterator<Item = (&K, &V)> {
        let pages = self.0.range(keys.start().get_page_number()..=keys.end().get_page_number());
        let entries = pages.flat_map(|(_, page)| page.iter().map(|(key, value)| (key, value)));
        entries.filter(move |(key, _)| keys.contains(key))
    }
}

#[cfg(test)]
mod tests {
    use std::mem;

    use super::*;

    #[test]
    fn matches_btree_map_and_writes_do_not_affect_clones() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut cow_map, mut map) = (CowMap::default(), BTreeMap::new());
        for round in 0..20 {
            let (copy, before) = (cow_map.clone(), map.clone());
            for value in 0..3000 {
                let key = JobNumber(random.u64(..2000));
                assert_eq!(cow_map.get(&key), map.get(&key));
                if random.u8(..10) == 0 {
                    assert_eq!(
                        cow_map.get_mut(&key).map(mem::take),
                        map.get_mut(&key).map(mem::take)
                    );
                } else if round % 2 == 0 {
                    cow_map.insert(key, value);
                    map.insert(key, value);
                } else {
                    assert_eq!(cow_map.remove(&key), map.remove(&key));
                }
            }
            let keys = JobNumber(random.u64(..1000))..=JobNumber(random.u64(1000..2000));
            assert!(cow_map.range(keys.clone()).rev().eq(map.range(keys).rev()));
            assert!(copy.range(JobNumber::MIN..=JobNumber::MAX).eq(&before));
        }
    }
}
