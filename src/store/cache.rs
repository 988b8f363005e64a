//! The keys that were used lately, present or absent, within a budget of bytes.
//!
//! Entries lie end to end in chunks, in the order in which they came. That wastes little memory, allocates
//! nothing for an entry, and keeps a directory's files together for a listing. The oldest chunk leaves first, but an
//! entry that has been read meanwhile goes round again.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use bytes::{Buf, BufMut, Bytes};
use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::{Sequence, Version};

/// A chunk is this share of the budget, within the two bounds.
const CHUNKS_PER_BUDGET: usize = 16;
const CHUNK_BYTES_MIN: usize = 256;
/// Clearing a chunk of this size takes some tens of microseconds.
const CHUNK_BYTES_MAX: usize = 32 << 10;
/// An entry's slot in the index, which is two thirds full on average and grows by doubling.
const INDEX_BYTES: usize = 32;
/// The most chunks whose entries go round again in one insertion, which must not walk a cache in which everything has
/// been read.
const REPRIEVED_CHUNKS_MAX: usize = 2;
/// Other rows lie between the inodes of two files that were made one after the other.
const LOOK_AHEAD_ENTRIES: usize = 4;

/// An entry begins with its state, the lengths of its key and value, and its sequence. The key and the value follow.
const HEAD_BYTES: usize = 1 + 2 + 4 + 8;
const NO_VALUE: u32 = u32::MAX;
const UNREAD: u8 = 0;
const READ: u8 = 1;
const REMOVED: u8 = 2;

struct Entry<'a> {
    state: u8,
    sequence: Sequence,
    key: &'a [u8],
    value: Option<&'a [u8]>,
}

impl<'a> Entry<'a> {
    fn at(mut bytes: &'a [u8]) -> Self {
        let (state, key_bytes, value_bytes) = (bytes.get_u8(), bytes.get_u16_ne(), bytes.get_u32_ne());
        let sequence = Sequence(bytes.get_u64_ne());
        let (key, rest) = bytes.split_at(key_bytes.into());
        Self { state, sequence, key, value: (value_bytes != NO_VALUE).then(|| &rest[..value_bytes as usize]) }
    }

    fn write(&self, mut out: impl BufMut) {
        out.put_u8(self.state);
        out.put_u16_ne(self.key.len() as u16);
        out.put_u32_ne(self.value.map_or(NO_VALUE, |value| value.len() as u32));
        out.put_u64_ne(self.sequence.0);
        out.put_slice(self.key);
        out.put_slice(self.value.unwrap_or_default());
    }

    fn bytes(&self) -> usize {
        HEAD_BYTES + self.key.len() + self.value.map_or(0, <[u8]>::len)
    }
}

#[derive(Clone, Copy)]
struct Place {
    /// The chunk's number, which counts all that there have been, and wraps.
    chunk: u32,
    offset: u32,
}

#[derive(Default)]
pub struct Cache {
    hasher: RandomState,
    /// Each entry's place, by the key's hash. Of two keys with the same one, only the later is cached.
    index: HashMap<u64, Place>,
    chunks: VecDeque<Vec<u8>>,
    first_chunk: u32,
    last_hit: Option<Place>,
    chunks_bytes: usize,
    /// The size of the entries that are not removed.
    live_bytes: usize,
    bytes_max: usize,
    /// The size of a new chunk, unless its first entry is larger.
    new_chunk_bytes: usize,
}

impl Cache {
    pub fn new(bytes_max: u64) -> Self {
        let bytes_max = bytes_max.try_into().unwrap_or(usize::MAX);
        let new_chunk_bytes = (bytes_max / CHUNKS_PER_BUDGET).clamp(CHUNK_BYTES_MIN, CHUNK_BYTES_MAX);
        Self { bytes_max, new_chunk_bytes, ..Self::default() }
    }

    /// The entry at `place`, and whatever follows it.
    fn bytes_at(&mut self, Place { chunk, offset }: Place) -> &mut [u8] {
        &mut self.chunks[chunk.wrapping_sub(self.first_chunk) as usize][offset as usize..]
    }

    /// Spares a walk over neighbouring keys the index, which is seldom in the processor's cache.
    fn look_ahead(&self, key: &[u8]) -> Option<Place> {
        let (mut place, (_, group)) = (self.last_hit?, key.split_last()?);
        let chunk = &self.chunks[place.chunk.wrapping_sub(self.first_chunk) as usize];
        let mut entry =
            Some(Entry::at(&chunk[place.offset as usize..])).filter(|last| last.key.starts_with(group))?;
        for _ in 0..LOOK_AHEAD_ENTRIES {
            if entry.state != REMOVED && entry.key == key {
                return Some(place);
            }
            place.offset += entry.bytes() as u32;
            entry = Entry::at(Some(&chunk[place.offset as usize..]).filter(|rest| !rest.is_empty())?);
        }
        None
    }

    pub fn get(&mut self, key: &[u8]) -> Option<Version> {
        let place = self.look_ahead(key).or_else(|| self.index.get(&self.hasher.hash_one(key)).copied())?;
        self.last_hit = Some(place);
        let bytes = self.bytes_at(place);
        bytes[0] = READ;
        let entry = Some(Entry::at(bytes)).filter(|entry| entry.key == key)?;
        Some(Version { value: entry.value.map(Bytes::copy_from_slice), sequence: entry.sequence })
    }

    pub fn remove(&mut self, key: &[u8]) {
        if let Some(place) = self.index.remove(&self.hasher.hash_one(key)) {
            self.strike(place);
        }
    }

    fn strike(&mut self, place: Place) {
        let bytes = self.bytes_at(place);
        bytes[0] = REMOVED;
        self.live_bytes -= Entry::at(bytes).bytes();
    }

    pub fn insert(&mut self, key: &[u8], value: Option<&[u8]>, sequence: Sequence) {
        if u16::try_from(key.len()).is_err() {
            return;
        }
        let (hash, entry) = (self.hasher.hash_one(key), Entry { state: UNREAD, sequence, key, value });
        // An entry that cannot stay must not push out all others first.
        if entry.bytes() + INDEX_BYTES > self.bytes_max {
            return self.remove(key);
        }
        if let Some(&place) = self.index.get(&hash) {
            // Most rows keep their length, and a few are written all the time.
            let bytes = self.bytes_at(place);
            if Entry::at(bytes).bytes() == entry.bytes() {
                return Entry { state: READ, ..entry }.write(bytes);
            }
            self.strike(place);
        }
        self.append(hash, &entry);
        self.make_room();
    }

    fn append(&mut self, hash: u64, entry: &Entry) {
        if self.chunks.back().is_none_or(|last| last.capacity() - last.len() < entry.bytes()) {
            let chunk = Vec::with_capacity(self.new_chunk_bytes.max(entry.bytes()));
            self.chunks_bytes += chunk.capacity();
            self.chunks.push_back(chunk);
        }
        let last = self.chunks.len() - 1;
        let chunk = &mut self.chunks[last];
        let place = Place { chunk: self.first_chunk.wrapping_add(last as u32), offset: chunk.len() as u32 };
        entry.write(chunk);
        self.index.insert(hash, place);
        self.live_bytes += entry.bytes();
    }

    fn bytes(&self) -> usize {
        self.chunks_bytes + self.index.len() * INDEX_BYTES
    }

    fn make_room(&mut self) {
        // Otherwise files that come and go would fill the whole budget with holes.
        if self.chunks_bytes > 3 * self.live_bytes + 2 * self.new_chunk_bytes {
            self.clear_oldest_chunk(|_| true);
        }
        let mut cleared_count = 0;
        while self.bytes() > self.bytes_max {
            self.clear_oldest_chunk(|entry| entry.state == READ && cleared_count < REPRIEVED_CHUNKS_MAX);
            cleared_count += 1;
        }
    }

    fn clear_oldest_chunk(&mut self, stays: impl Fn(&Entry) -> bool) {
        self.last_hit = None;
        let chunk = self.chunks.pop_front().unwrap_or_default();
        self.first_chunk = self.first_chunk.wrapping_add(1);
        self.chunks_bytes -= chunk.capacity();
        let mut rest = &chunk[..];
        while !rest.is_empty() {
            let entry = Entry::at(rest);
            rest.advance(entry.bytes());
            if entry.state != REMOVED {
                let hash = self.hasher.hash_one(entry.key);
                self.live_bytes -= entry.bytes();
                if stays(&entry) {
                    self.append(hash, &Entry { state: UNREAD, ..entry });
                } else {
                    self.index.remove(&hash);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;

    use super::*;

    const ROOMY: u64 = 1 << 20;

    fn put(cache: &mut Cache, number: u32) {
        cache.insert(&number.to_be_bytes(), Some(&[0; 20]), Sequence::default());
    }

    proptest! {
        #[test]
        fn it_gives_the_latest_version_or_none_and_keeps_its_budget(
            bytes_max in prop_oneof![0..3000u64, Just(ROOMY)],
            steps in vec((0..3u8, vec(0..4u8, 0..3), option::of(prop_oneof![0..3usize, 0..400usize])), 0..300),
        ) {
            let mut cache = Cache { first_chunk: u32::MAX - 3, ..Cache::new(bytes_max) };
            let mut model = BTreeMap::new();
            for (number, (action, key, length)) in (0..).zip(steps) {
                match action {
                    0 => {
                        let value = length.map(|length| Bytes::from(vec![number as u8; length]));
                        cache.insert(&key, value.as_deref(), Sequence(number));
                        model.insert(key, (value, Sequence(number)));
                    }
                    1 => {
                        cache.remove(&key);
                        model.remove(&key);
                    }
                    _ => {
                        let found = cache.get(&key).map(|found| (found.value, found.sequence));
                        prop_assert!(found.as_ref() == model.get(&key) || found.is_none() && bytes_max < ROOMY);
                    }
                }
                prop_assert!(cache.bytes() as u64 <= bytes_max);
            }
        }
    }

    #[test]
    fn a_key_that_is_read_outlasts_those_that_are_not() {
        let mut cache = Cache::new(4000);
        for number in 0..1000 {
            put(&mut cache, number);
            assert!(cache.get(&0u32.to_be_bytes()).is_some());
        }
        assert!(cache.get(&900u32.to_be_bytes()).is_none() && cache.get(&999u32.to_be_bytes()).is_some());
    }

    #[test]
    fn keys_that_come_and_go_take_no_more_room_in_the_end() {
        let mut cache = Cache::new(ROOMY);
        put(&mut cache, 0);
        for number in 1..10_000 {
            put(&mut cache, number);
            cache.remove(&number.to_be_bytes());
        }
        assert!(cache.bytes() <= 4 * cache.new_chunk_bytes && cache.get(&0u32.to_be_bytes()).is_some());
    }
}
