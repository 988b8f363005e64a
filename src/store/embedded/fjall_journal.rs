//! The journals of a store of format 4 or older, which fjall wrote. They are read until their commits are in tables.
//!
//! In fjall's format 3, `N.jnl` is a run of batches, all numbers little-endian:
//!
//! ```text
//! 1, item count u32, sequence u64
//! 2, kind u8, compression u8, keyspace u64, key length u16, length u32, stored length u32, key, value
//! ...
//! 3, XXH3 of the items u64, "FJL\x03"
//! ```

use std::io;
use std::path::{Path, PathBuf};

use bytes::Buf;
use xxhash_rust::xxh3::xxh3_64;

use super::record::{Commit, Header};
use super::tables::{HEADER_KEY, ROW_TAG};

const START_BYTES: usize = 13;
const ITEM_HEAD_BYTES: usize = 21;
const END_BYTES: usize = 13;
const VALUE: u8 = 0;
const DELETION: u8 = 1;
const UNCOMPRESSED: u8 = 0;

/// Gives the journals' paths, oldest first.
pub fn list(database: &Path) -> io::Result<Vec<PathBuf>> {
    let mut ids = Vec::new();
    for entry in database.read_dir()? {
        let name = entry?.file_name();
        ids.extend(name.to_str().and_then(|name| name.strip_suffix(".jnl")?.parse::<u64>().ok()));
    }
    ids.sort_unstable();
    Ok(ids.into_iter().map(|id| database.join(format!("{id}.jnl"))).collect())
}

/// Gives a journal's commits up to the first that is torn or damaged, each with the offset at which it ends.
pub fn read_all(contents: &[u8]) -> impl Iterator<Item = (Commit<'_>, u64)> {
    let batches = std::iter::successors(read_batch(contents), |&(_, rest)| read_batch(rest));
    batches.map(|(commit, rest)| (commit, (contents.len() - rest.len()) as u64))
}

/// The whole, intact batch that `bytes` starts with, and what follows it.
fn read_batch(bytes: &[u8]) -> Option<(Commit<'_>, &[u8])> {
    let (start, items) = bytes.split_at_checked(START_BYTES)?;
    let item_count = start.strip_prefix(&[1])?.get_u32_le();
    let (mut rest, mut header, mut rows) = (items, None, Vec::new());
    for _ in 0..item_count {
        let mut head = rest.split_off(..ITEM_HEAD_BYTES)?.strip_prefix(&[2])?;
        let (kind, compression, _) = (head.get_u8(), head.get_u8(), head.get_u64_le());
        let (key_bytes, _, value_bytes) = (head.get_u16_le(), head.get_u32_le(), head.get_u32_le());
        let key = rest.split_off(..usize::from(key_bytes))?;
        let value = rest.split_off(..value_bytes as usize)?;
        match (kind, compression) {
            (VALUE, UNCOMPRESSED) if key == HEADER_KEY => header = Some(Header::decode(value)?),
            (VALUE, UNCOMPRESSED) => rows.push((key.strip_prefix(ROW_TAG)?, Some(value))),
            (DELETION, UNCOMPRESSED) => rows.push((key.strip_prefix(ROW_TAG)?, None)),
            _ => return None,
        }
    }
    let items = &items[..items.len() - rest.len()];
    let mut end = rest.split_off(..END_BYTES)?.strip_prefix(&[3])?;
    if end.get_u64_le() != xxh3_64(items) || end != b"FJL\x03" {
        return None;
    }
    Some((Commit { header: header?, rows }, rest))
}
