//! The seam between a drive and its directory. All of a drive's file I/O passes through [`Disk`].

mod linux;
mod local;
#[cfg(any(test, feature = "sim"))]
pub mod memory;
mod watched;

use std::io;
use std::ops::Range;

use bytes::Bytes;
use fanfs_control::Sought;
use fanfs_rpc::Piped;

pub use self::local::LocalDisk;
pub use self::watched::{GivenUp, Watched};
pub use super::engine::Durability;

/// The size of the buffer for zeroing, where the file system has no call for that.
const BUFFER_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfMissing {
    Fail,
    Create,
}

#[derive(Clone, Copy, Debug)]
pub struct FileStatus {
    pub length: u64,
    pub allocated_bytes: u64,
    /// Whether the file still has its name. It may have been removed although it is open.
    pub is_linked: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub available_bytes: u64,
    /// How many more files can be made, or `None` if the file system sets no limit.
    pub available_files: Option<u64>,
}

pub trait Pending<T>: Future<Output = io::Result<T>> + Send {}
impl<T, F: Future<Output = io::Result<T>> + Send> Pending<T> for F {}

/// The files of one drive. Names are relative to the drive's directory. Nothing is durable unless a method says so.
pub trait Disk: Clone + Send + Sync + 'static {
    type File: Clone + Send + Sync + 'static;

    fn open(&self, name: &str, if_missing: IfMissing) -> impl Pending<Self::File>;
    /// Reads a range, which is short only at the end of the file.
    fn read(&self, file: &Self::File, offset: u64, length: usize) -> impl Pending<Vec<u8>>;
    /// Reads a range if the page cache has all of it. Does not wait for the disk.
    fn read_cached(&self, _file: &Self::File, _offset: u64, _length: usize) -> Option<Vec<u8>> {
        None
    }
    /// Reads a range past the page cache, which it leaves as it is.
    fn read_medium(&self, name: &str, offset: u64, length: usize) -> impl Pending<Vec<u8>>;
    /// Takes hold of `bytes` for sending, if they are in the page cache and `is_sound` accepts each piece of `checked`,
    /// which are the blocks around them. Does not wait for the disk.
    fn pipe(
        &self,
        _file: &Self::File,
        _bytes: Range<u64>,
        _checked: Range<u64>,
        _is_sound: impl FnMut(&[u8]) -> bool,
    ) -> Option<Piped> {
        None
    }
    /// Writes the chunks one after another. It may have written a part when it fails.
    fn write(
        &self,
        file: &Self::File,
        offset: u64,
        chunks: Vec<Bytes>,
        durability: Durability,
    ) -> impl Pending<()>;
    /// Writes whole blocks past the page cache, but only as far as the disk's own cache. Returns false if they are
    /// still to be written, as when the file system or a buffer's address rules that out.
    fn write_medium(&self, name: &str, offset: u64, chunks: Vec<Bytes>) -> impl Pending<bool>;
    fn truncate(&self, file: &Self::File, length: u64) -> impl Pending<()>;
    /// Lets `range` be written on a full disk, and lengthens the file to its end.
    fn allocate(&self, file: &Self::File, range: Range<u64>) -> impl Pending<()>;
    /// Makes `range` read as zeros and frees its blocks. The length stays.
    fn punch(&self, file: &Self::File, range: Range<u64>) -> impl Pending<()>;
    /// Whether the file system may have given a file of this size blocks that nobody asked for.
    fn speculates(&self, _allocated_bytes: u64) -> bool {
        false
    }
    /// Frees the blocks that nobody asked for, and changes no byte. Nothing may write the file meanwhile.
    fn trim(&self, _file: &Self::File) -> impl Pending<()> {
        std::future::ready(Ok(()))
    }
    /// Finds the next data or hole. Returns `None` from the end of the file on, and if no data follows.
    fn seek(&self, file: &Self::File, offset: u64, sought: Sought) -> impl Pending<Option<u64>>;
    /// Makes the file's bytes and length durable. Linux's file systems save a new file's name with them.
    fn sync(&self, file: &Self::File) -> impl Pending<()>;
    /// Begins to write the file's changes to the medium, and promises nothing.
    fn write_behind(&self, _file: &Self::File) -> impl Pending<()> {
        std::future::ready(Ok(()))
    }
    /// The file's status, without waiting for the disk.
    fn status(&self, file: &Self::File) -> io::Result<FileStatus>;

    fn exists(&self, name: &str) -> impl Pending<bool>;
    /// The names in `directory`, in any order.
    fn names(&self, directory: &str) -> impl Pending<Vec<String>>;
    /// The space that each file takes, or `None` if there is no such file.
    fn allocated_bytes(&self, names: Vec<String>) -> impl Pending<Vec<Option<u64>>>;
    /// Removes a file, and succeeds if there is none.
    fn remove(&self, name: &str) -> impl Pending<()>;
    /// Renames a file. That is durable for names directly in the drive's directory.
    fn rename(&self, from: &str, to: &str) -> impl Pending<()>;
    /// Makes directories, and skips those that exist.
    fn make_directories(&self, names: Vec<String>) -> impl Pending<()>;
    /// Makes every earlier change durable. Fails if any write-back has failed since the last call.
    fn sync_all(&self) -> impl Pending<()>;
    /// The free space, without waiting for the disk.
    fn space(&self) -> io::Result<DiskSpace>;
}

/// Writes zeros over the data in `range`, and neither fills holes nor lengthens the file.
pub async fn zero_data<D: Disk>(disk: &D, file: &D::File, mut range: Range<u64>) -> io::Result<()> {
    while let Some(start) = disk.seek(file, range.start, Sought::Data).await?.filter(|&at| at < range.end) {
        let hole = disk.seek(file, start, Sought::Hole).await?.unwrap_or(range.end);
        range.start = hole.min(range.end).min(start + BUFFER_BYTES);
        let zeros = vec![0; (range.start - start) as usize];
        disk.write(file, start, vec![zeros.into()], Durability::Cached).await?;
    }
    Ok(())
}
