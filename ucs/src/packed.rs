//! A sorted map for what a worker keeps of each of its many peers.
//!
//! A third of a B-tree is empty, and up to half of a hash table. Here the entries lie in sorted
//! runs, each of which is allocated at little more than its length.

use std::ops::RangeInclusive;

/// A run is split past this length, which bounds what one change moves.
const LONGEST_RUN: usize = 128;
/// A run grows by this many entries.
const STEP: usize = 4;

/// A sorted map with little unused room.
pub struct PackedMap<K, V> {
    /// No run is empty.
    runs: Vec<Vec<(K, V)>>,
}

impl<K, V> Default for PackedMap<K, V> {
    fn default() -> Self {
        Self { runs: Vec::new() }
    }
}

impl<K: Ord, V> PackedMap<K, V> {
    /// The run in which a key belongs, and where in that it is or would be.
    fn locate(&self, key: &K) -> (usize, Result<usize, usize>) {
        let run = self.runs.partition_point(|run| run[0].0 <= *key).saturating_sub(1);
        let search = |run: &Vec<(K, V)>| run.binary_search_by(|entry| entry.0.cmp(key));
        (run, self.runs.get(run).map_or(Err(0), search))
    }

    /// Whether it has no entry.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// The value of a key.
    pub fn get(&self, key: &K) -> Option<&V> {
        let (run, place) = self.locate(key);
        place.ok().map(|place| &self.runs[run][place].1)
    }

    /// Whether a key has a value.
    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    /// Gives a key its value, and returns the one that it had.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let (index, place) = match self.locate(&key) {
            (run, Ok(place)) => {
                return Some(std::mem::replace(&mut self.runs[run][place].1, value));
            }
            (run, Err(place)) => (run, place),
        };
        if self.runs.is_empty() {
            self.runs.push(Vec::new());
        }
        let run = &mut self.runs[index];
        if run.len() == run.capacity() {
            run.reserve_exact(STEP);
        }
        run.insert(place, (key, value));
        if run.len() > LONGEST_RUN {
            let upper = run.split_off(LONGEST_RUN / 2);
            run.shrink_to_fit();
            self.runs.insert(index + 1, upper);
        }
        None
    }

    /// Takes a key's value away.
    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (index, place) = self.locate(key);
        let run = self.runs.get_mut(index)?;
        let (_, value) = run.remove(place.ok()?);
        if run.is_empty() {
            self.runs.remove(index);
        } else if run.capacity() > run.len() + 2 * STEP {
            run.shrink_to_fit();
        }
        Some(value)
    }

    /// Keeps only the keys that are chosen.
    pub fn retain(&mut self, mut keeps: impl FnMut(&K) -> bool) {
        self.runs.retain_mut(|run| {
            run.retain(|entry| keeps(&entry.0));
            run.shrink_to_fit();
            !run.is_empty()
        });
    }

    /// The values, in the order of their keys.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.runs.iter().flatten().map(|entry| &entry.1)
    }

    /// The values of the keys in a range, in order.
    pub fn values_of(&self, keys: RangeInclusive<K>) -> impl Iterator<Item = &V> {
        let (run, Ok(place) | Err(place)) = self.locate(keys.start());
        let entries = self.runs[run..].iter().flatten().skip(place);
        entries.take_while(move |entry| entry.0 <= *keys.end()).map(|entry| &entry.1)
    }
}
