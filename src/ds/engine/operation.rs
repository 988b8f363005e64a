//! The file operations on the hot path. Each owns its descriptor and buffers, so whoever carries it out
//! can finish even when the caller has gone.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};
use rustix::io::ReadWriteFlags;

/// The most chunks in one write: the kernel's `IOV_MAX`. A longer write comes back short.
pub(super) const CHUNKS_MAX: usize = 1024;
pub(super) const FILE_MODE: Mode = Mode::RUSR.union(Mode::WUSR);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Cached,
    /// The written bytes are on the disk before the write returns.
    Synced,
}

impl Durability {
    pub(super) fn flags(self) -> ReadWriteFlags {
        match self {
            Self::Cached => ReadWriteFlags::empty(),
            Self::Synced => ReadWriteFlags::DSYNC,
        }
    }
}

pub enum Operation {
    /// Appends to `buffer`, up to its capacity, which therefore need not be zeroed.
    Read {
        file: Arc<OwnedFd>,
        offset: u64,
        buffer: Vec<u8>,
    },
    Write {
        file: Arc<OwnedFd>,
        offset: u64,
        chunks: Vec<Bytes>,
        durability: Durability,
    },
    Sync {
        file: Arc<OwnedFd>,
    },
    Open {
        directory: Arc<OwnedFd>,
        name: CString,
        flags: OFlags,
        opened: Option<OwnedFd>,
    },
}

impl Operation {
    /// Makes the system call on this thread.
    pub(super) fn run(&mut self) -> io::Result<usize> {
        Ok(rustix::io::retry_on_intr(|| match self {
            Self::Read { file, offset, buffer } => rustix::io::pread(&*file, spare_capacity(buffer), *offset),
            Self::Write { file, offset, chunks, durability } => {
                let slices: Vec<_> =
                    chunks.iter().take(CHUNKS_MAX).map(|chunk| IoSlice::new(chunk)).collect();
                rustix::io::pwritev2(&*file, &slices, *offset, durability.flags())
            }
            Self::Sync { file } => rustix::fs::fdatasync(&*file).map(|()| 0),
            Self::Open { directory, name, flags, opened } => {
                *opened = Some(rustix::fs::openat(&*directory, &*name, *flags, FILE_MODE)?);
                Ok(0)
            }
        })?)
    }
}

/// Reads a range if the page cache has all of it, which spares a read its task and the trip to a ring or a thread.
pub fn read_from_cache(file: &OwnedFd, offset: u64, length: usize) -> Option<Vec<u8>> {
    let (offset, mut buffer) = (libc::off_t::try_from(offset).ok()?, Vec::<u8>::with_capacity(length));
    let vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: length };
    // SAFETY: the one vector is the buffer's spare capacity, which nothing else borrows during the call.
    let result = unsafe { libc::preadv2(file.as_raw_fd(), &vector, 1, offset, libc::RWF_NOWAIT) };
    (usize::try_from(result) == Ok(length)).then(|| {
        // SAFETY: the kernel has filled this many bytes of the capacity.
        unsafe { buffer.set_len(length) };
        buffer
    })
}
