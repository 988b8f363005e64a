//! A Bloom filter of the names in folders that this process has made.
//!
//! Every create first looks for its name, and finding that there is none is a search of the whole store, or a
//! round trip to its database. Most files are made in new folders, where this answers instead.

use std::hash::BuildHasher;

use fanfs_layout::FileId;
use foldhash::fast::FixedState;

/// 16 MiB. Tests get a filter that they can fill.
const WORDS: usize = if cfg!(test) { 4 } else { 1 << 21 };
/// Until then, about one absent name in a hundred is searched for.
const NAMES_MAX: usize = 5 * WORDS;

#[derive(Default)]
pub struct NewNames {
    /// Ids rise, so this folder and all with higher ids have had every name noted.
    first_folder: Option<FileId>,
    words: Vec<u64>,
    count: usize,
}

/// A word of the filter, and four of its bits.
fn place(folder: FileId, name: &[u8]) -> (usize, u64) {
    let hash = FixedState::default().hash_one((folder, name));
    let bits = (0..4).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63));
    ((hash >> 32) as usize % WORDS, bits)
}

impl NewNames {
    fn covers(&self, folder: FileId) -> bool {
        self.first_folder.is_some_and(|first| folder.0 >= first.0)
    }

    pub(super) fn note_folder(&mut self, folder: FileId) {
        if self.first_folder.is_none() || self.count >= NAMES_MAX {
            *self = Self { first_folder: Some(folder), words: vec![0; WORDS], count: 0 };
        }
    }

    pub(super) fn note_name(&mut self, folder: FileId, name: &[u8]) {
        if self.covers(folder) {
            let (word, bits) = place(folder, name);
            self.words[word] |= bits;
            self.count += 1;
        }
    }

    pub fn lacks(&self, folder: FileId, name: &[u8]) -> bool {
        self.covers(folder) && {
            let (word, bits) = place(folder, name);
            self.words[word] & bits != bits
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_that_was_noted_is_ever_said_to_be_absent() {
        let (mut filter, mut noted) = (NewNames::default(), Vec::new());
        for folder in (10..20).map(FileId) {
            filter.note_folder(folder);
            for number in 0..7 {
                let (folder, name) = (FileId(folder.0 - u64::from(number % 3)), [number]);
                filter.note_name(folder, &name);
                noted.push((folder, name));
                assert!(noted.iter().all(|(folder, name)| !filter.lacks(*folder, name)));
            }
        }
        assert!((100..200).any(|number| filter.lacks(FileId(19), &[number])));
        assert!(!filter.lacks(FileId(9), b"in an older folder"));
    }
}
