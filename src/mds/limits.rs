//! The limits that several layers share, and those that a test may want to reach.

use std::fmt::Debug;

/// The most that one READ or WRITE carries, which is also the most that Linux sends.
pub const IO_BYTES_MAX: u32 = 1 << 20;
/// The largest RPC record: one READ or WRITE, and the operations around it.
pub const RECORD_BYTES_MAX: u32 = IO_BYTES_MAX + (16 << 10);
/// How many rows one transaction of a background job deals with, which bounds how long it holds its locks.
pub const PAGE_ROWS: usize = 256;
/// How deep a directory can be made or moved. No path that Linux takes has more than half as many names.
pub const DEPTH_MAX: usize = 4096;
/// How far a walk to the root goes. A directory can come to lie below [`DEPTH_MAX`] when one above it is moved.
pub const ANCESTORS_MAX: usize = 4 * DEPTH_MAX;

/// The sizes of a server's tables. A server has the default ones.
#[derive(Clone, Copy, Debug)]
pub struct ServerLimits {
    pub clients: usize,
    /// How much state of each kind all clients together may hold. An entry takes about 500 bytes.
    pub entries: usize,
    /// How much state of each kind one client may hold, so that it cannot use up the table.
    pub entries_per_client: usize,
    /// How many holdings a report lists. With the longest paths, that many fit one reply.
    pub listed_holdings: usize,
    /// How many rows one transaction copies for a snapshot.
    pub copied_rows: usize,
    /// The size of the filter of new names, in words of 8 bytes.
    pub name_filter_words: usize,
    /// How many decoded inodes each thread keeps.
    pub recent_inodes: usize,
    /// How many files in a row a client must have left empty before its next ones get no object until they are written.
    pub empty_files_min: u32,
}

impl Default for ServerLimits {
    fn default() -> Self {
        Self {
            clients: 32_768,
            entries: 1 << 21,
            entries_per_client: 1 << 18,
            listed_holdings: 2000,
            copied_rows: 128,
            name_filter_words: 1 << 21,
            recent_inodes: 128,
            empty_files_min: 4,
        }
    }
}

#[cfg(any(test, feature = "sim"))]
impl ServerLimits {
    /// Limits that a test can reach.
    pub const SMALL: Self = Self {
        clients: 64,
        entries: 384,
        entries_per_client: 256,
        listed_holdings: 16,
        copied_rows: 4,
        name_filter_words: 4,
        recent_inodes: 2,
        empty_files_min: u32::MAX,
    };
}
