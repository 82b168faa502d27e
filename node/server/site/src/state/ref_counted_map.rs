//! A map that stores each value once, with a reference count.

use serde::{Deserialize, Serialize};

use super::cow_map::{CowMap, PageKey};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RefCountedMap<K: PageKey, V>(CowMap<K, (V, u32)>);

impl<K: PageKey, V> Default for RefCountedMap<K, V> {
    fn default() -> Self {
        Self(CowMap::default())
    }
}

impl<K: PageKey, V: Clone> RefCountedMap<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key).map(|(value, _)| value)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.0.values().map(|(value, _)| value)
    }

    pub fn iter_counts(&self) -> impl Iterator<Item = (K, u32)> {
        self.0.iter().map(|(key, (_, ref_count))| (*key, *ref_count))
    }

    pub fn add_reference(&mut self, key: K, value: &V) {
        match self.0.get_mut(&key) {
            Some((_, ref_count)) => *ref_count += 1,
            None => self.0.insert(key, (value.clone(), 1)),
        }
    }

    /// Decrements the reference count of `key`. Returns whether the entry was removed.
    pub fn remove_reference(&mut self, key: &K) -> bool {
        let Some((_, ref_count)) = self.0.get_mut(key) else { return false };
        *ref_count -= 1;
        *ref_count == 0 && self.0.remove(key).is_some()
    }
}
