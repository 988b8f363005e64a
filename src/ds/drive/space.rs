//! Whether a drive has room.
//!
//! A drive is full or it is not, whatever the size of a write. A write that was refused is redirected, and the
//! metadata server moves its segment only off a drive that is reported full.

use fanfs_control::TRANSFER_BYTES_MAX;

use crate::disk::DiskSpace;

const MIB: u64 = 1 << 20;
/// The smallest reserve. It leaves room for the file system's own needs, and for a metadata store on the same disk.
const RESERVE_BYTES_MIN: u64 = 48 * MIB;
const RESERVE_BYTES_MAX: u64 = 4096 * MIB;
const RESERVE_FILES: u64 = 256;
pub const ROOM_BYTES_MIN: u64 = TRANSFER_BYTES_MAX as u64;
/// The room that a full drive needs to take writes again. Free space wavers as the file system allocates, and the
/// drive's condition should not waver with it.
const ROOM_BYTES_TO_RESUME: u64 = 4 * MIB;
/// How much is written between looks at the file system, which others may be filling too.
const CREDIT_BYTES_MAX: u64 = 8 * MIB;
const BLOCK_BYTES: u64 = 4096;

pub fn journal_bytes(disk: DiskSpace) -> u64 {
    (disk.total_bytes / 32 / MIB).clamp(8, 256) * MIB
}

#[derive(Default)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    credit_bytes: u64,
    is_low: bool,
    /// Whether the file system refused a write whatever it reports, as under a quota. A test write ends this.
    pub was_refused: bool,
}

impl Space {
    pub fn observe(&mut self, disk: DiskSpace) {
        let reserve = (disk.total_bytes / 100).clamp(RESERVE_BYTES_MIN, RESERVE_BYTES_MAX);
        self.total_bytes = disk.total_bytes;
        self.free_bytes = disk.available_bytes.saturating_sub(reserve);
        self.is_low = self.free_bytes < if self.is_low { ROOM_BYTES_TO_RESUME } else { ROOM_BYTES_MIN }
            || disk.available_files.is_some_and(|files| files < RESERVE_FILES);
        self.credit_bytes = self.free_bytes.min(CREDIT_BYTES_MAX);
    }

    pub fn is_full(&self) -> bool {
        self.is_low || self.was_refused
    }

    pub fn needs_test_write(&self) -> bool {
        self.was_refused && !self.is_low
    }

    /// Takes `bytes` from the credit. Returns false if the file system must be looked at before this write.
    pub fn spend(&mut self, bytes: u64) -> bool {
        self.credit_bytes = self.credit_bytes.saturating_sub(bytes + BLOCK_BYTES);
        self.credit_bytes > 0
    }
}
