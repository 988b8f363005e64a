//! What the store asks of a database.
//!
//! The limits are within FoundationDB's (10 kB keys, 100 kB values, 10 MB transactions with 1 MB
//! advised), and the key limit within what PostgreSQL can index, so that either can be an engine.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::CommitNumber;

use super::{LeaderLease, Sequence, StoreError};

pub const KEY_BYTES_MAX: usize = 2_000;
pub const VALUE_BYTES_MAX: usize = 100_000;
/// The keys and values that one operation should change at most. Today's engines take more.
pub const WRITE_BATCH_BYTES_MAX: usize = 4_000_000;
/// A commit takes whole batches up to this size, or one larger batch.
pub const GROUP_BYTES_MAX: usize = 1_000_000;
/// The bytes of queued changes beyond which new work waits, unless the engine asks for less.
pub const BACKLOG_BYTES_MAX: usize = 8 * GROUP_BYTES_MAX;
/// The most reads that wait for the engine at once. Each takes a thread, and in PostgreSQL a connection.
pub const READERS_MAX: usize = 8;

/// A row's key. Most fit inside the value itself, so that finding and comparing them follows no pointer.
pub type Key = byteview::ByteView;
pub type Row = (Key, Bytes);

/// A new value for a key, or its deletion.
#[derive(Clone)]
pub struct Change {
    pub key: Key,
    /// `None` deletes the key.
    pub value: Option<Bytes>,
}

impl Change {
    pub fn bytes(&self) -> usize {
        self.key.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

/// The changes of one operation: all of them become durable, or none.
#[derive(Clone)]
pub struct WriteBatch {
    pub sequence: Sequence,
    pub changes: Arc<Vec<Change>>,
    pub bytes: usize,
}

impl WriteBatch {
    pub fn check_limits(&self) -> Result<(), StoreError> {
        let check = |what, bytes, bytes_max| {
            if bytes > bytes_max { Err(StoreError::TooLarge { what, bytes, bytes_max }) } else { Ok(()) }
        };
        for change in self.changes.iter() {
            check("key", change.key.len(), KEY_BYTES_MAX)?;
            check("value", change.value.as_ref().map_or(0, Bytes::len), VALUE_BYTES_MAX)?;
        }
        if self.bytes > WRITE_BATCH_BYTES_MAX {
            tracing::warn!(self.bytes, "one operation changed unusually much of the metadata store");
        }
        Ok(())
    }
}

/// A writer's turn. Taking a generation fences the holders of all earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generation(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub free_bytes: u64,
    /// What is left is needed to commit removals and to compact: refuse growth.
    pub is_low: bool,
}

/// How long a read of an engine takes, which decides where it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distance {
    /// A read is mostly answered from this machine's memory, and sometimes waits for its disk.
    Local,
    /// Every read takes a round trip.
    Remote,
    /// A read never blocks, and its answer is held back for this long on the runtime's clock.
    #[cfg_attr(
        not(any(test, feature = "sim")),
        expect(dead_code, reason = "only the engine in memory has it")
    )]
    Simulated(Duration),
}

/// An ordered key-value database. Several threads may read while another commits.
pub trait Engine: Send + Sync {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError>;

    /// Gives the value of each key, in the same order.
    fn get_many(&self, keys: &[Key]) -> Vec<Result<Option<Bytes>, StoreError>> {
        keys.iter().map(|key| self.get(key)).collect()
    }

    /// The first `limit` rows whose keys have `prefix`, starting at `from`, which has it too.
    fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError>;

    fn distance(&self) -> Distance;

    fn take_generation(&self) -> Result<Generation, StoreError>;

    /// Applies all changes or none, durably, if `generation` is still the latest. Keys are distinct.
    fn commit(&self, generation: Generation, changes: &[&Change]) -> Result<(), StoreError>;

    fn space(&self) -> Result<Space, StoreError>;

    /// Keeps house. The committer calls it between commits, and regularly when idle.
    fn maintain(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// How much may be waiting for a commit when [`Space::is_low`] turns true.
    fn backlog_bytes_max(&self) -> usize {
        BACKLOG_BYTES_MAX
    }

    /// The number of the last commit, or `None` if the database has replicas of its own, so that its commits need no
    /// shipping.
    fn last_commit(&self) -> Option<CommitNumber> {
        None
    }

    fn leader_lease(&self) -> LeaderLease {
        LeaderLease::default()
    }
}
