//! How much of the disk the store keeps for itself, and the ballast that it keeps from others.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::FallocateFlags;

use super::Fault;

const MIB: u64 = 1 << 20;
/// Up to this size, a disk keeps room to rewrite its tables whatever their size.
const SMALL_DISK_BYTES: u64 = 512 * MIB;

/// The seam through which tests give the store a disk of any size.
pub type Measure = Box<dyn Fn(&Path) -> io::Result<Usage> + Send>;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl Usage {
    pub fn of(directory: &Path) -> io::Result<Self> {
        let disk = rustix::fs::statvfs(directory)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        Ok(Self { total_bytes: bytes(disk.f_blocks), free_bytes: bytes(disk.f_bavail) })
    }

    /// Gives the room for a journal, its flush and an ordinary compaction.
    pub fn working_bytes(self) -> u64 {
        (self.total_bytes / 200).clamp(24 * MIB, 2048 * MIB).min(self.total_bytes / 8)
    }

    /// The size of a journal and of a table while space is tight.
    pub fn step_bytes(self) -> u64 {
        (self.working_bytes() / 8).clamp(MIB / 4, 4 * MIB)
    }

    pub fn ballast_bytes(self) -> u64 {
        (self.total_bytes / 16).min(16 * MIB)
    }

    /// The free space below which growth is refused.
    pub fn reserve_bytes(self, tables_bytes: u64) -> u64 {
        // Removals free space only once the surviving rows have been copied.
        let wanted = self.working_bytes() + tables_bytes / 2;
        // A data server stops at 1% within 48 MiB..4 GiB. Staying below that keeps a disk that
        // is full of file data from refusing metadata as well.
        let data_reserve = (self.total_bytes / 100).clamp(48 * MIB, 4096 * MIB);
        if self.total_bytes <= SMALL_DISK_BYTES { wanted } else { wanted.min(data_reserve / 4 * 3) }
    }
}

/// A file that only holds space, for when someone else has filled the disk.
pub struct Ballast {
    file: File,
    bytes: u64,
}

impl Ballast {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        Ok(Self { bytes: file.metadata()?.len(), file })
    }

    pub fn missing_bytes(&self, usage: Usage) -> u64 {
        usage.ballast_bytes().saturating_sub(self.bytes)
    }

    /// Grows to full size if that leaves the working space free, and says whether it has grown.
    pub fn restore(&mut self, usage: Usage) -> Result<bool, Fault> {
        let missing = self.missing_bytes(usage);
        if missing == 0 || usage.free_bytes < missing + usage.working_bytes() {
            return Ok(false);
        }
        match rustix::fs::fallocate(&self.file, FallocateFlags::empty(), self.bytes, missing) {
            Ok(()) => self.bytes += missing,
            Err(rustix::io::Errno::OPNOTSUPP) => {
                tracing::warn!("the metadata disk cannot set space aside; keep others from filling it");
                self.bytes += missing;
            }
            Err(errno) => return Err(errno.into()),
        }
        Ok(true)
    }

    /// Gives up `bytes`, and no more: whoever filled the disk may take the rest. False if empty.
    pub fn release(&mut self, bytes: u64) -> io::Result<bool> {
        if self.bytes == 0 {
            return Ok(false);
        }
        self.bytes = self.bytes.saturating_sub(bytes);
        self.file.set_len(self.bytes)?;
        // ext4 reuses freed blocks only after it has committed their release.
        self.file.sync_all()?;
        Ok(true)
    }
}
