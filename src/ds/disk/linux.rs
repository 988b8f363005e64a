//! What a drive asks of Linux's page cache and of XFS, beyond the calls that every file system has.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use fanfs_rpc::Piped;
use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io::{Errno, pread};
use rustix::ioctl::{Getter, Opcode, ioctl, opcode};
use rustix::param::page_size;

/// The number of the system call `cachestat`, on every architecture that Rust supports but MIPS. Linux has it from 6.5.
const SYS_CACHESTAT: libc::c_long = 451;
/// The size of the pieces in which piped bytes are checked. They stay in the processor's cache.
const PIECE_BYTES: usize = 128 << 10;
/// XFS's `struct fsxattr`, which begins with the file's flags.
type XfsAttributes = [u32; 7];
const FS_IOC_FSGETXATTR: Opcode = opcode::read::<XfsAttributes>(b'X', 31);
/// The flag that XFS sets on a file for which `fallocate` has set blocks aside.
const FS_XFLAG_PREALLOC: u32 = 2;
/// The size below which XFS sets no blocks aside for a file.
pub const SPECULATION_BYTES_MIN: u64 = 64 << 10;
/// The most holes that one trim frees. It bounds how long the sealing of a very sparse object is held up.
const TRIMMED_HOLES_MAX: usize = 1024;

/// A buffer for one piece. The alignment halves the time of the kernel's copy on AMD processors, which are slow if the
/// target lies a few bytes further into its page than the source.
#[repr(align(4096))]
struct Piece([u8; PIECE_BYTES]);

thread_local! {
    static PIECE: RefCell<Box<Piece>> = RefCell::new(Box::new(Piece([0; PIECE_BYTES])));
}

/// Puts `bytes` in a pipe if they are cached, and then shows `checked`, which lies in the same pages, to `is_sound`.
///
/// The order matters. The pipe holds a reference to each page, and the kernel neither evicts nor replaces a page that
/// is referred to. So what is checked is what will be sent, whoever brought it into the cache, and when.
pub fn pipe_checked(
    file: &OwnedFd,
    bytes: Range<u64>,
    checked: Range<u64>,
    mut is_sound: impl FnMut(&[u8]) -> bool,
) -> Option<Piped> {
    // Otherwise the splice would make this thread wait for the disk.
    if !is_cached(file, &bytes) {
        return None;
    }
    let piped = Piped::from_file(file.as_fd(), bytes.start, (bytes.end - bytes.start) as usize)?;
    let are_sound = PIECE.with_borrow_mut(|buffer| {
        checked.clone().step_by(PIECE_BYTES).all(|offset| {
            let piece = &mut buffer.0[..PIECE_BYTES.min((checked.end - offset) as usize)];
            pread(file, &mut *piece, offset) == Ok(piece.len()) && is_sound(piece)
        })
    });
    are_sound.then_some(piped)
}

fn is_cached(file: &OwnedFd, bytes: &Range<u64>) -> bool {
    let page_bytes = page_size() as u64;
    let start = bytes.start - bytes.start % page_bytes;
    let (range, mut counts) = ([start, bytes.end.next_multiple_of(page_bytes) - start], [0u64; 5]);
    // SAFETY: the two arrays have the layouts of `cachestat_range` and `cachestat`, and outlive the call.
    let result =
        unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
    result == 0 && counts[0] * page_bytes == range[1]
}

/// Begins to write a file's pages out. It does not wait for that to end, so it leaves errors for a sync to report.
pub fn write_behind(file: &OwnedFd) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn is_on_xfs(file: &OwnedFd) -> io::Result<bool> {
    Ok(fs::fstatfs(file)?.f_type == libc::XFS_SUPER_MAGIC)
}

/// Frees the blocks that XFS has set aside in the hope of further appends. Nothing may write the file meanwhile.
///
/// They lie beyond the end, and in each hole that a write beyond the end has left. XFS would free the first kind
/// within minutes, and the second never.
pub fn trim_xfs(file: &OwnedFd, length: u64, allocated_bytes: u64) -> rustix::io::Result<()> {
    let punch = |offset, length| {
        fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, length)
    };
    punch(length.next_multiple_of(page_size() as u64), allocated_bytes)?;
    // SAFETY: the call fills one `struct fsxattr`, whose size the opcode states.
    let [flags, ..] = unsafe { ioctl(file, Getter::<FS_IOC_FSGETXATTR, XfsAttributes>::new()) }?;
    // Blocks that a user has asked for look like holes too.
    if flags & FS_XFLAG_PREALLOC != 0 {
        return Ok(());
    }
    let mut offset = 0;
    for _ in 0..TRIMMED_HOLES_MAX {
        let hole = fs::seek(file, SeekFrom::Hole(offset))?;
        if hole >= length {
            break;
        }
        offset = match fs::seek(file, SeekFrom::Data(hole)) {
            Err(Errno::NXIO) => return punch(hole, length - hole),
            data => data?,
        };
        punch(hole, offset - hole)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;
    use std::os::unix::fs::FileExt;
    use std::os::unix::net::UnixStream;

    use rustix::fs::Advice;

    use super::*;

    const ALL: Range<u64> = 0..160 << 10;

    /// Makes a synced file. It is on a disk, since the pages of a tmpfs cannot be evicted.
    fn synced_file() -> (File, OwnedFd) {
        let file = tempfile::tempfile_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        file.write_all_at(&vec![7; ALL.end as usize], 0).unwrap();
        file.sync_all().unwrap();
        let descriptor = file.try_clone().unwrap().into();
        (file, descriptor)
    }

    fn evict(file: &OwnedFd) {
        fs::fadvise(file, 0, None, Advice::DontNeed).unwrap();
    }

    #[test]
    fn piped_pages_cannot_be_evicted_between_the_check_and_the_send() {
        let ((_, file), mut checked) = (synced_file(), Vec::new());
        let has_cachestat = is_cached(&file, &ALL);
        let piped = pipe_checked(&file, 5..ALL.end - 5, ALL, |piece| {
            evict(&file);
            checked.extend_from_slice(piece);
            is_cached(&file, &ALL)
        });
        assert_eq!(piped.is_some(), has_cachestat);
        if let Some(mut piped) = piped {
            let (sender, mut receiver) = UnixStream::pair().unwrap();
            let mut sent = vec![0; piped.remaining()];
            let mut filled = 0;
            while piped.remaining() > 0 {
                let bytes = piped.send(sender.as_fd()).unwrap();
                receiver.read_exact(&mut sent[filled..][..bytes]).unwrap();
                filled += bytes;
            }
            assert!(checked.len() == ALL.end as usize && sent == checked[5..checked.len() - 5]);
        }
    }

    #[test]
    fn bytes_that_are_unsound_missing_or_not_cached_are_not_piped() {
        let (file, descriptor) = synced_file();
        assert!(pipe_checked(&descriptor, ALL, ALL, |piece| piece.len() == PIECE_BYTES).is_none());
        file.set_len(ALL.end - 1).unwrap();
        assert!(pipe_checked(&descriptor, 0..ALL.end - 1, ALL, |_| true).is_none());
        file.sync_all().unwrap();
        evict(&descriptor);
        assert!(pipe_checked(&descriptor, 0..4096, 0..4096, |_| true).is_none());
    }
}
