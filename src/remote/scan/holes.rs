//! Finding the holes of a source's file. These calls block.

use std::os::fd::OwnedFd;

use fanfs_control::Stamp;
use fanfs_control::import::{HOLES_MAX, Hole};
use rustix::fs::{AtFlags, Mode, OFlags, SeekFrom, Statx, StatxFlags, openat, seek, statx};
use rustix::io::Errno;

/// The unit of `stx_blocks`.
const STAT_BLOCK_BYTES: u64 = 512;

/// The holes of the version of a regular file that `status` describes. It gives none if it cannot be sure, and
/// opens only a file that takes less room than its size.
pub fn find(directory: &OwnedFd, name: &std::ffi::CStr, status: &Statx) -> Vec<Hole> {
    if status.stx_blocks.saturating_mul(STAT_BLOCK_BYTES) >= status.stx_size {
        return Vec::new();
    }
    let search = || {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = openat(directory, name, flags, Mode::empty())?;
        let holes = list(&file, status.stx_size)?;
        let after =
            statx(&file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)?;
        if Stamp::of_file(&after) == Stamp::of_file(status) { Ok(holes) } else { Err(Errno::STALE) }
    };
    search().unwrap_or_default()
}

fn list(file: &OwnedFd, size: u64) -> Result<Vec<Hole>, Errno> {
    let (mut holes, mut offset) = (Vec::new(), 0);
    while offset < size && holes.len() < HOLES_MAX {
        let start = seek(file, SeekFrom::Hole(offset))?;
        if start >= size {
            break;
        }
        let end = match seek(file, SeekFrom::Data(start)) {
            Err(Errno::NXIO) => size,
            found => found?.min(size),
        };
        // Some file systems answer every seek that they do not know with the offset that they are at.
        if start < offset || end <= start {
            return Err(Errno::INVAL);
        }
        holes.push(Hole { start, end });
        offset = end;
    }
    Ok(holes)
}
