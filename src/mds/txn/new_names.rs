//! A Bloom filter of the names in directories that this process has made.
//!
//! Every create first looks for its name, and finding that there is none is a search of the whole store, or a
//! round trip to its database. Most files are made in new directories, where this answers instead.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use crossbeam_utils::CachePadded;
use fanfs_layout::FileId;
use foldhash::fast::FixedState;

use super::Txn;
use crate::error::FsError;
use crate::schema::ACCOUNTS;

/// How many names a filter takes for each word. Until then, about one absent name in a hundred is searched for.
const NAMES_PER_WORD: usize = 5;

pub struct NewNames(ArcSwap<Filter>);

struct Filter {
    /// Ids rise, so every directory with a higher id than this has had all its names noted.
    last_uncovered: FileId,
    word_count: usize,
    /// The words are allocated with the first name.
    words: OnceLock<Box<[AtomicU64]>>,
    name_count: CachePadded<AtomicUsize>,
}

impl Filter {
    fn new(word_count: usize, last_uncovered: FileId) -> Self {
        Self { last_uncovered, word_count, words: OnceLock::new(), name_count: CachePadded::default() }
    }

    /// Gives a word of the filter and four of its bits, if the filter covers the directory.
    fn bits_of(&self, directory: FileId, name: &[u8]) -> Option<(&AtomicU64, u64)> {
        if directory <= self.last_uncovered {
            return None;
        }
        let hash = FixedState::default().hash_one((directory, name));
        let bits = (0..4).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63));
        let words = self.words.get_or_init(|| (0..self.word_count).map(|_| AtomicU64::new(0)).collect());
        Some((&words[(hash >> 32) as usize % self.word_count], bits))
    }
}

impl NewNames {
    pub fn new(word_count: usize, last_file: FileId) -> Self {
        Self(ArcSwap::from_pointee(Filter::new(word_count, last_file)))
    }

    pub fn note(&self, directory: FileId, name: &[u8]) {
        let filter = self.0.load();
        if let Some((word, bits)) = filter.bits_of(directory, name) {
            word.fetch_or(bits, Ordering::AcqRel);
            filter.name_count.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Says whether the directory is known never to have had the name.
    pub fn lacks(&self, directory: FileId, name: &[u8]) -> bool {
        self.0
            .load()
            .bits_of(directory, name)
            .is_some_and(|(word, bits)| word.load(Ordering::Acquire) & bits != bits)
    }
}

impl Txn<'_> {
    /// Gives the id for a new directory. A full filter is first replaced by one for the directories to come.
    pub fn new_directory_id(&mut self) -> Result<FileId, FsError> {
        let (db, filter) = (self.db, self.db.new_names.0.load());
        if filter.name_count.load(Ordering::Relaxed) >= NAMES_PER_WORD * filter.word_count {
            self.run_alone()?;
            db.new_names.0.store(Filter::new(filter.word_count, db.ids.last_file()).into());
        }
        let id = self.new_file_id();
        self.rows.note_unused(ACCOUNTS.at(id).key());
        Ok(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noted_name_is_never_lacking_and_few_others_pass_for_one() {
        let (names, old, new) = (NewNames::new(1024, FileId(7)), FileId(7), FileId(8));
        let name = |number: usize| number.to_string().into_bytes();
        for number in 0..1024 * NAMES_PER_WORD {
            names.note(new, &name(number));
        }
        assert!((0..1024 * NAMES_PER_WORD).all(|number| !names.lacks(new, &name(number))));
        assert!((10_000..11_000).filter(|&number| names.lacks(new, &name(number))).count() > 970);
        assert!(!names.lacks(old, b"any"));
    }
}
