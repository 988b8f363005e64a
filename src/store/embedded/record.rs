//! A commit as the journal holds it. All numbers are big-endian.
//!
//! ```text
//! file:    salt u64, record, record, ...
//! record:  checksum u64, length of the rest u64, version u32, generation u64, commit u64, change, change, ...
//! change:  key length u16, value length u32 or all ones for a deletion, key, value
//! ```
//!
//! A checksum is XXH3, seeded with the checksum before it or the salt. Files are used again without being erased, and
//! the chain keeps whatever lies after the last record from passing for the next, even if a user has chosen its bytes.

use bytes::{Buf, BufMut, Bytes};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::engine::{Change, Generation};

pub const SALT_BYTES: usize = 8;
const CHECKSUM_BYTES: usize = 8;
const LENGTH_BYTES: usize = 8;
const CHANGE_HEAD_BYTES: usize = 2 + 4;
const NO_VALUE: u32 = u32::MAX;

/// The header is part of every commit, and the tables hold that of the last one in them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub version: u32,
    pub generation: Generation,
    /// Counts commits from 1, across restarts.
    pub commit: u64,
}

impl Header {
    pub const BYTES: usize = 20;

    pub fn encode(self, mut out: impl BufMut) {
        out.put_u32(self.version);
        out.put_u64(self.generation.0);
        out.put_u64(self.commit);
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut bytes = bytes.get(..Self::BYTES)?;
        Some(Self {
            version: bytes.get_u32(),
            generation: Generation(bytes.get_u64()),
            commit: bytes.get_u64(),
        })
    }
}

/// A whole, intact commit that has been read from a journal.
#[derive(Debug, PartialEq, Eq)]
pub struct Commit<'a> {
    pub header: Header,
    /// Each key, with its value unless it is deleted.
    pub rows: Vec<(&'a [u8], Option<&'a [u8]>)>,
}

impl Commit<'_> {
    pub fn changes(&self) -> impl Iterator<Item = Change> {
        self.rows
            .iter()
            .map(|&(key, value)| Change { key: key.into(), value: value.map(Bytes::copy_from_slice) })
    }
}

/// The end of a file's records, and what the next must continue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub end: u64,
    seed: u64,
}

impl Chain {
    /// Gives the chain of a file that is begun anew. Its first record brings the salt with it.
    pub fn begin(salt: u64) -> Self {
        Self { end: 0, seed: salt }
    }

    /// The number of bytes that [`Self::append`] will write.
    pub fn bytes_for(self, changes: &[&Change]) -> usize {
        let salt_bytes = if self.end == 0 { SALT_BYTES } else { 0 };
        let changes_bytes: usize = changes.iter().map(|change| CHANGE_HEAD_BYTES + change.bytes()).sum();
        salt_bytes + CHECKSUM_BYTES + LENGTH_BYTES + Header::BYTES + changes_bytes
    }

    /// Fills `out` with the next record, and gives the chain as it is after that.
    pub fn append(self, header: Header, changes: &[&Change], mut out: &mut [u8]) -> Self {
        let end = self.end + out.len() as u64;
        if self.end == 0 {
            out.put_u64(self.seed);
        }
        let (mut checksum, covered) = out.split_at_mut(CHECKSUM_BYTES);
        let length = covered.len() - LENGTH_BYTES;
        let mut rest = &mut *covered;
        rest.put_u64(length as u64);
        header.encode(&mut rest);
        for Change { key, value } in changes {
            rest.put_u16(key.len().try_into().expect("the committer has checked the key's length"));
            rest.put_u32(value.as_ref().map_or(NO_VALUE, |value| value.len() as u32));
            rest.put_slice(key);
            rest.put_slice(value.as_deref().unwrap_or_default());
        }
        assert!(rest.is_empty(), "a record fills the room that was measured for it");
        let seed = xxh3_64_with_seed(covered, self.seed);
        checksum.put_u64(seed);
        Self { end, seed }
    }
}

/// Gives a file's commits up to the first that is torn, damaged or left over, each with the chain as it is after it.
pub fn read_all(contents: &[u8]) -> impl Iterator<Item = (Commit<'_>, Chain)> {
    let salt = contents.first_chunk().copied().map(u64::from_be_bytes);
    let first = salt.and_then(|seed| read_next(contents, Chain { end: SALT_BYTES as u64, seed }));
    std::iter::successors(first, |&(_, chain)| read_next(contents, chain))
}

fn read_next(contents: &[u8], chain: Chain) -> Option<(Commit<'_>, Chain)> {
    let mut covered = &contents[chain.end as usize..];
    let checksum = covered.try_get_u64().ok()?;
    let mut rest = covered;
    let length = usize::try_from(rest.try_get_u64().ok()?).ok()?;
    let mut rest = rest.get(..length)?;
    if xxh3_64_with_seed(&covered[..LENGTH_BYTES + length], chain.seed) != checksum {
        return None;
    }
    let mut commit = Commit { header: Header::decode(rest.split_off(..Header::BYTES)?)?, rows: Vec::new() };
    while !rest.is_empty() {
        let (key_bytes, value_bytes) = (rest.try_get_u16().ok()?, rest.try_get_u32().ok()?);
        let key = rest.split_off(..usize::from(key_bytes))?;
        let value =
            if value_bytes == NO_VALUE { None } else { Some(rest.split_off(..value_bytes as usize)?) };
        commit.rows.push((key, value));
    }
    let end = chain.end + (CHECKSUM_BYTES + LENGTH_BYTES + length) as u64;
    Some((commit, Chain { end, seed: checksum }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes a record for each number over the start of `file`, and gives where each ends.
    fn write(file: &mut Vec<u8>, mut chain: Chain, commits: std::ops::Range<u64>) -> Vec<Chain> {
        let changes = [
            Change { key: b"gone"[..].into(), value: None },
            Change { key: b""[..].into(), value: Some(Bytes::new()) },
            Change { key: b"key"[..].into(), value: Some("value".into()) },
        ];
        let append = |commit| {
            let start = chain.end as usize;
            let end = start + chain.bytes_for(&changes.each_ref());
            file.resize(end.max(file.len()), 0);
            let header = Header { commit, ..Header::default() };
            chain = chain.append(header, &changes.each_ref(), &mut file[start..end]);
            chain
        };
        commits.map(append).collect()
    }

    fn numbers(file: &[u8]) -> Vec<u64> {
        read_all(file).map(|(commit, _)| commit.header.commit).collect()
    }

    #[test]
    fn a_cut_or_a_changed_byte_ends_the_file_just_before_its_record() {
        let mut file = Vec::new();
        let chains = write(&mut file, Chain::begin(7), 0..3);
        assert!(read_all(&file).map(|(_, chain)| chain).eq(chains.iter().copied()));
        for index in 0..file.len() {
            let whole =
                Vec::from_iter(0..chains.iter().filter(|chain| chain.end <= index as u64).count() as u64);
            assert_eq!(numbers(&file[..index]), whole);
            let mut mangled = file.clone();
            mangled[index] ^= 1 << (index % 8);
            assert_eq!(numbers(&mangled), whole, "byte {index}");
        }
    }

    #[test]
    fn records_that_are_left_over_do_not_continue_new_ones() {
        let mut file = Vec::new();
        let chains = write(&mut file, Chain::begin(7), 0..4);
        write(&mut file, chains[0], 9..10);
        assert_eq!(numbers(&file), [0, 9]);
        write(&mut file, Chain::begin(8), 0..1);
        assert_eq!(numbers(&file), [0]);
    }

    #[test]
    fn a_fuzzed_file_gives_only_commits_that_it_had() {
        let mut file = Vec::new();
        write(&mut file, Chain::begin(7), 0..5);
        fanfs_testkit::fuzz::rounds(500, |_| {
            let damaged = fanfs_testkit::fuzz::damaged(&file);
            let count = read_all(&damaged).count();
            assert!(read_all(&damaged).eq(read_all(&file).take(count)));
        });
    }

    #[test]
    fn a_fuzzed_record_with_a_true_checksum_is_read_within_its_bounds() {
        let mut file = Vec::new();
        write(&mut file, Chain::begin(7), 0..1);
        fanfs_testkit::fuzz::rounds(500, |_| {
            let body = fanfs_testkit::fuzz::damaged(&file[SALT_BYTES + CHECKSUM_BYTES + LENGTH_BYTES..]);
            let covered = [&(body.len() as u64).to_be_bytes(), &body[..]].concat();
            let forged =
                [&[0; SALT_BYTES], &xxh3_64_with_seed(&covered, 0).to_be_bytes(), &covered[..]].concat();
            assert!(read_all(&forged).all(|(_, chain)| chain.end == forged.len() as u64));
        });
    }
}
