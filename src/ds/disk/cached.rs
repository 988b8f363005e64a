//! An open file, and which of its bytes in the page cache need no verifying.
//!
//! Bytes are *trusted* once this process has written or verified them, and only until they may have come off the
//! medium again. So the kernel's readahead is turned off, every read withdraws trust before it begins, and
//! trusted bytes are handed out only if the medium was not touched to get them.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::fs::{self, Advice, Stat};
use rustix::param::page_size;

use super::Payload;
use crate::ds::engine::read_from_cache;
use crate::rpc::Piped;

/// More than reads in flight can cut an object into. Beyond it, all trust is withdrawn.
const RANGES_MAX: usize = 256;
/// The same on every architecture that Rust supports but MIPS. Linux has it from 6.5.
const SYS_CACHESTAT: libc::c_long = 451;

#[derive(Default)]
struct Trust {
    ranges: RangeSet<u64>,
    /// As of our own last change. Others mean that another program has been at the file.
    stamps: Stamps,
}

pub struct CachedFile {
    pub descriptor: Arc<OwnedFd>,
    trust: Mutex<Trust>,
}

/// The ctime and the atime, which our own reads leave alone.
type Stamps = [(i64, u64); 2];

fn stamps(status: &Stat) -> Stamps {
    [(status.st_ctime, status.st_ctime_nsec), (status.st_atime, status.st_atime_nsec)]
}

fn pages_around(bytes: &Range<u64>) -> Range<u64> {
    let page_bytes = page_size() as u64;
    bytes.start - bytes.start % page_bytes..bytes.end.next_multiple_of(page_bytes)
}

impl CachedFile {
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        fs::fadvise(&descriptor, 0, None, Advice::Random)?;
        Ok(Self { descriptor: Arc::new(descriptor), trust: Mutex::default() })
    }

    pub fn status(&self) -> io::Result<Stat> {
        let status = fs::fstat(&self.descriptor)?;
        let mut trust = self.trust.lock();
        if trust.stamps != stamps(&status) {
            *trust = Trust { ranges: RangeSet::new(), stamps: stamps(&status) };
        }
        Ok(status)
    }

    /// Comes before anything that may bring pages of `bytes` off the medium.
    pub fn distrust(&self, bytes: Range<u64>) {
        if !bytes.is_empty() {
            self.trust.lock().ranges.remove(pages_around(&bytes));
        }
    }

    pub fn distrust_all(&self) {
        self.trust.lock().ranges.clear();
    }

    pub fn trust(&self, bytes: Range<u64>) {
        let ranges = &mut self.trust.lock().ranges;
        if ranges.len() >= RANGES_MAX {
            ranges.clear();
        }
        if !bytes.is_empty() {
            ranges.insert(bytes);
        }
    }

    pub fn note_written(&self, bytes: Range<u64>) -> io::Result<()> {
        let status = fs::fstat(&self.descriptor)?;
        self.trust.lock().stamps = stamps(&status);
        self.trust(bytes);
        Ok(())
    }

    /// Does not wait for the writes to end, so it leaves their errors for a sync to report.
    pub fn write_behind(&self) -> io::Result<()> {
        // SAFETY: the call takes no pointer.
        let result =
            unsafe { libc::sync_file_range(self.descriptor.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn is_trusted(&self, bytes: &Range<u64>) -> bool {
        self.trust.lock().ranges.get(&bytes.start).is_some_and(|trusted| trusted.end >= bytes.end)
    }

    /// `None` unless all of `bytes` are trusted and still in the cache.
    pub fn trusted(&self, bytes: Range<u64>, may_pipe: bool) -> Option<Payload> {
        let length = (bytes.end - bytes.start) as usize;
        // A read that does not wait is no proof: it gives zeros for a page whose write-back has failed.
        if !self.is_trusted(&bytes) || !self.is_cached(&bytes) {
            return None;
        }
        let reads_before = blocks_read_by_this_thread();
        let pipe = || Piped::from_file(self.descriptor.as_fd(), bytes.start, length).map(Payload::Piped);
        let payload = may_pipe.then(pipe).flatten().or_else(|| {
            let mut buffer = Vec::with_capacity(length);
            (read_from_cache(&self.descriptor, bytes.start, &mut buffer) == Some(length))
                .then_some(Payload::Copied(buffer))
        });
        if blocks_read_by_this_thread() != reads_before {
            self.distrust_all();
        }
        // A read by another thread may have begun meanwhile.
        payload.filter(|_| self.is_trusted(&bytes))
    }

    fn is_cached(&self, bytes: &Range<u64>) -> bool {
        let pages = pages_around(bytes);
        let (range, mut counts) = ([pages.start, pages.end - pages.start], [0u64; 5]);
        // SAFETY: the two arrays have the layouts of `cachestat_range` and `cachestat`, and outlive the call.
        let result = unsafe {
            libc::syscall(SYS_CACHESTAT, self.descriptor.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0)
        };
        result == 0 && counts[0] * page_size() as u64 == range[1]
    }
}

fn blocks_read_by_this_thread() -> libc::c_long {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer leads to a whole `rusage`, for which zeros are valid whether or not the call fills it.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_inblock
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;
    use std::os::unix::fs::FileExt;
    use std::os::unix::net::UnixStream;

    use super::*;

    const ALL: Range<u64> = 0..128 << 10;

    /// On a disk: the pages of a tmpfs cannot be evicted.
    fn written_file() -> (File, CachedFile) {
        let file = tempfile::tempfile_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        file.write_all_at(&vec![7; ALL.end as usize], 0).unwrap();
        let cached = CachedFile::new(file.try_clone().unwrap().into()).unwrap();
        assert!(cached.trusted(ALL, true).is_none());
        cached.note_written(ALL).unwrap();
        (file, cached)
    }

    fn bytes_of(payload: Payload) -> Vec<u8> {
        let mut piped = match payload {
            Payload::Copied(bytes) => return bytes,
            Payload::Piped(piped) => piped,
        };
        let ((sender, mut receiver), mut received) = (UnixStream::pair().unwrap(), Vec::new());
        piped.send(sender.as_fd()).unwrap();
        drop(sender);
        receiver.read_to_end(&mut received).unwrap();
        received
    }

    #[test]
    fn trusted_bytes_are_given_out_if_the_kernel_tells_what_is_cached() {
        for may_pipe in [false, true] {
            let (_file, cached) = written_file();
            let payload = cached.trusted(5..40_005, may_pipe);
            let found = payload.map(|payload| (matches!(payload, Payload::Piped(_)), bytes_of(payload)));
            assert!(found == cached.is_cached(&ALL).then(|| (may_pipe, vec![7; 40_000])));
        }
    }

    #[test]
    fn trust_ends_with_eviction_and_with_a_read_of_the_same_page() {
        for may_pipe in [false, true] {
            let (file, cached) = written_file();
            cached.distrust(70_000..70_001);
            assert!(cached.trusted(69_990..69_991, may_pipe).is_none());
            cached.trust(ALL);
            file.sync_all().unwrap();
            fs::fadvise(&file, 0, None, Advice::DontNeed).unwrap();
            assert!(cached.trusted(ALL, may_pipe).is_none());
        }
    }

    #[test]
    fn a_change_by_someone_else_ends_all_trust() {
        let (file, cached) = written_file();
        let before = stamps(&cached.status().unwrap());
        assert!(cached.is_trusted(&ALL));
        while stamps(&fs::fstat(&file).unwrap()) == before {
            file.write_all_at(b"rot", 0).unwrap();
        }
        cached.status().unwrap();
        assert!(!cached.is_trusted(&(4096..8192)));
    }
}
