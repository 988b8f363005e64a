//! A directory on a local file system, locked against other servers.

use std::ffi::CString;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::{Buf, Bytes};
use fanfs_control::Sought;
use fanfs_rpc::Piped;
use rustix::fs::{self, Access, Advice, AtFlags, FallocateFlags, FlockOperation, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, pread, pwritev, retry_on_intr};
use tokio::time::{Instant, sleep};

use super::{Disk, DiskSpace, Durability, FileStatus, IfMissing, linux, zero_data};
use crate::engine::{Operation, blocking, perform, read_from_cache};

/// How long a locked drive is tried again. A killed server's io_uring can hold its descriptors, and so its lock, for a
/// moment.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_RETRY: Duration = Duration::from_millis(50);
const STAT_BLOCK_BYTES: u64 = 512;
/// The alignment that `O_DIRECT` needs, of offsets, lengths and addresses.
const ALIGNMENT: usize = 4096;

#[derive(Clone)]
pub struct LocalDisk {
    path: Arc<Path>,
    directory: Arc<OwnedFd>,
    device: u64,
    inode: u64,
    is_xfs: bool,
}

impl LocalDisk {
    pub fn new(path: &Path) -> anyhow::Result<Self> {
        let directory = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .context("cannot open the directory")?;
        fs::accessat(&directory, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::empty())
            .context("cannot write to the directory")?;
        let status = fs::fstat(&directory)?;
        let is_xfs = linux::is_on_xfs(&directory)?;
        Ok(Self {
            path: path.into(),
            directory: Arc::new(directory),
            device: status.st_dev,
            inode: status.st_ino,
            is_xfs,
        })
    }

    pub fn is_same_directory(&self, other: &Self) -> bool {
        (self.device, self.inode) == (other.device, other.inode)
    }

    /// Locks the drive until the last clone is dropped.
    pub async fn lock(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match fs::flock(&self.directory, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) if Instant::now() < deadline => sleep(LOCK_RETRY).await,
                Err(Errno::WOULDBLOCK) => bail!("the directory is in use by another server"),
                locked => return locked.context("cannot lock the directory"),
            }
        }
    }

    /// The id of the file system. It is the same for all directories on it, also in different processes, and unlike any
    /// other machine's.
    pub fn filesystem(&self) -> u64 {
        let machine = std::fs::read("/proc/sys/kernel/random/boot_id")
            .unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().to_vec());
        xxhash_rust::xxh3::xxh3_64_with_seed(&machine, self.device)
    }

    async fn in_directory(
        &self,
        call: impl FnOnce(&OwnedFd) -> rustix::io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        on_file(&self.directory, call).await
    }
}

async fn on_file(
    file: &Arc<OwnedFd>,
    call: impl FnOnce(&OwnedFd) -> rustix::io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let file = file.clone();
    blocking(move || Ok(call(&file)?)).await
}

fn tolerate(harmless: Errno, result: rustix::io::Result<()>) -> rustix::io::Result<()> {
    result.or_else(|error| if error == harmless { Ok(()) } else { Err(error) })
}

fn read_aligned(file: &OwnedFd, offset: u64, length: usize) -> rustix::io::Result<Vec<u8>> {
    let skipped = offset as usize % ALIGNMENT;
    let (start, span) = (offset - skipped as u64, (skipped + length).next_multiple_of(ALIGNMENT));
    let mut buffer = vec![0; span + ALIGNMENT];
    let base = buffer.as_ptr().addr().next_multiple_of(ALIGNMENT) - buffer.as_ptr().addr();
    let mut filled = 0;
    while filled < span && filled.is_multiple_of(ALIGNMENT) {
        let window = &mut buffer[base + filled..base + span];
        match retry_on_intr(|| pread(file, &mut *window, start + filled as u64))? {
            0 => break,
            bytes => filled += bytes,
        }
    }
    buffer.truncate(base + filled.clamp(skipped, skipped + length));
    buffer.drain(..base + skipped);
    Ok(buffer)
}

/// Takes the first `bytes` off `chunks`.
fn advance(chunks: &mut Vec<Bytes>, mut bytes: usize) {
    chunks.retain_mut(|chunk| {
        let taken = bytes.min(chunk.len());
        chunk.advance(taken);
        bytes -= taken;
        !chunk.is_empty()
    });
}

impl Disk for LocalDisk {
    type File = Arc<OwnedFd>;

    async fn open(&self, name: &str, if_missing: IfMissing) -> io::Result<Self::File> {
        let mut flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NOATIME;
        flags.set(OFlags::CREATE, if_missing == IfMissing::Create);
        let open = Operation::Open {
            directory: self.directory.clone(),
            name: CString::new(name)?,
            flags,
            opened: None,
        };
        let (Operation::Open { opened: Some(file), .. }, _) = perform(open).await? else {
            unreachable!("an open that succeeds has a descriptor")
        };
        // Clients read ahead themselves, and the kernel's guesses would make a splice start I/O.
        fs::fadvise(&file, 0, None, Advice::Random)?;
        Ok(Arc::new(file))
    }

    async fn read(&self, file: &Self::File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut buffer = Vec::with_capacity(length);
        while buffer.len() < length {
            let read = Operation::Read { file: file.clone(), offset: offset + buffer.len() as u64, buffer };
            let (Operation::Read { buffer: filled, .. }, bytes) = perform(read).await? else {
                unreachable!("an operation keeps its kind")
            };
            buffer = filled;
            if bytes == 0 {
                break;
            }
        }
        buffer.truncate(length);
        Ok(buffer)
    }

    fn read_cached(&self, file: &Self::File, offset: u64, length: usize) -> Option<Vec<u8>> {
        read_from_cache(file, offset, length)
    }

    async fn read_medium(&self, name: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let (directory, name) = (self.directory.clone(), name.to_owned());
        blocking(move || {
            let read = |flags| {
                let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NOATIME;
                let file = fs::openat(&directory, &name, flags, Mode::empty())?;
                read_aligned(&file, offset, length)
            };
            match read(OFlags::DIRECT) {
                // The file system has no direct I/O.
                Err(Errno::INVAL) => Ok(read(OFlags::empty())?),
                data => Ok(data?),
            }
        })
        .await
    }

    fn pipe(
        &self,
        file: &Self::File,
        bytes: Range<u64>,
        checked: Range<u64>,
        is_sound: impl FnMut(&[u8]) -> bool,
    ) -> Option<Piped> {
        linux::pipe_checked(file, bytes, checked, is_sound)
    }

    async fn write(
        &self,
        file: &Self::File,
        mut offset: u64,
        mut chunks: Vec<Bytes>,
        durability: Durability,
    ) -> io::Result<()> {
        chunks.retain(|chunk| !chunk.is_empty());
        while !chunks.is_empty() {
            let write = Operation::Write { file: file.clone(), offset, chunks, durability };
            let (Operation::Write { chunks: sent, .. }, bytes @ 1..) = perform(write).await? else {
                return Err(io::ErrorKind::WriteZero.into());
            };
            chunks = sent;
            advance(&mut chunks, bytes);
            offset += bytes as u64;
        }
        Ok(())
    }

    async fn write_medium(&self, name: &str, offset: u64, chunks: Vec<Bytes>) -> io::Result<bool> {
        if chunks.iter().any(|chunk| !chunk.as_ptr().addr().is_multiple_of(ALIGNMENT)) {
            return Ok(false);
        }
        let (directory, name) = (self.directory.clone(), name.to_owned());
        blocking(move || {
            let flags = OFlags::WRONLY | OFlags::DIRECT | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let slices = Vec::from_iter(chunks.iter().map(|chunk| IoSlice::new(chunk)));
            let written = fs::openat(&directory, &name, flags, Mode::empty())
                .and_then(|file| retry_on_intr(|| pwritev(&file, &slices, offset)));
            // An error of the medium is left to the write-back and the sync, which fail the drive and not the object.
            Ok(written == Ok(chunks.iter().map(Bytes::len).sum()))
        })
        .await
    }

    async fn truncate(&self, file: &Self::File, length: u64) -> io::Result<()> {
        on_file(file, move |file| fs::ftruncate(file, length)).await
    }

    async fn allocate(&self, file: &Self::File, Range { start, end }: Range<u64>) -> io::Result<()> {
        on_file(file, move |file| match fs::fallocate(file, FallocateFlags::empty(), start, end - start) {
            // Such a file system copies on write, so it cannot set blocks aside in any other way either.
            Err(Errno::OPNOTSUPP) => fs::ftruncate(file, end.max(fs::fstat(file)?.st_size as u64)),
            result => result,
        })
        .await
    }

    async fn punch(&self, file: &Self::File, Range { start, end }: Range<u64>) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match on_file(file, move |file| fs::fallocate(file, flags, start, end - start)).await {
            // Splitting an extent can need a block, which overwriting does not.
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::OPNOTSUPP | Errno::NOSPC)) => {
                zero_data(self, file, start..end).await
            }
            result => result,
        }
    }

    fn speculates(&self, allocated_bytes: u64) -> bool {
        self.is_xfs && allocated_bytes > linux::SPECULATION_BYTES_MIN
    }

    async fn trim(&self, file: &Self::File) -> io::Result<()> {
        let FileStatus { length, allocated_bytes, .. } = self.status(file)?;
        on_file(file, move |file| linux::trim_xfs(file, length, allocated_bytes)).await
    }

    async fn seek(&self, file: &Self::File, offset: u64, sought: Sought) -> io::Result<Option<u64>> {
        let from = if sought == Sought::Data { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
        let file = file.clone();
        blocking(move || match fs::seek(&file, from) {
            Err(Errno::NXIO) => Ok(None),
            found => Ok(Some(found?)),
        })
        .await
    }

    async fn sync(&self, file: &Self::File) -> io::Result<()> {
        perform(Operation::Sync { file: file.clone() }).await.map(drop)
    }

    async fn write_behind(&self, file: &Self::File) -> io::Result<()> {
        let file = file.clone();
        blocking(move || linux::write_behind(&file)).await
    }

    fn status(&self, file: &Self::File) -> io::Result<FileStatus> {
        let status = fs::fstat(file)?;
        Ok(FileStatus {
            length: status.st_size as u64,
            allocated_bytes: status.st_blocks as u64 * STAT_BLOCK_BYTES,
            is_linked: status.st_nlink > 0,
        })
    }

    async fn exists(&self, name: &str) -> io::Result<bool> {
        // By path: the open directory would still be there after a lazy unmount.
        let path: PathBuf = self.path.join(name);
        blocking(move || path.try_exists()).await
    }

    async fn names(&self, directory: &str) -> io::Result<Vec<String>> {
        let path = self.path.join(directory);
        let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        blocking(move || std::fs::read_dir(path)?.map(|entry| entry.map(name)).collect()).await
    }

    async fn allocated_bytes(&self, names: Vec<String>) -> io::Result<Vec<Option<u64>>> {
        let directory = self.directory.clone();
        let bytes = move |name| match fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            status => Ok(Some(status?.st_blocks as u64 * STAT_BLOCK_BYTES)),
        };
        blocking(move || names.into_iter().map(bytes).collect()).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        let name = name.to_owned();
        self.in_directory(move |directory| {
            tolerate(Errno::NOENT, fs::unlinkat(directory, name, AtFlags::empty()))
        })
        .await
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.in_directory(move |directory| {
            fs::renameat(directory, from, directory, to).and_then(|()| fs::fsync(directory))
        })
        .await
    }

    async fn make_directories(&self, names: Vec<String>) -> io::Result<()> {
        self.in_directory(move |directory| {
            names.iter().try_for_each(|name| tolerate(Errno::EXIST, fs::mkdirat(directory, name, Mode::RWXU)))
        })
        .await
    }

    async fn sync_all(&self) -> io::Result<()> {
        self.in_directory(|directory| fs::syncfs(directory)).await
    }

    fn space(&self) -> io::Result<DiskSpace> {
        let space = fs::fstatvfs(&self.directory)?;
        Ok(DiskSpace {
            total_bytes: space.f_blocks.saturating_mul(space.f_frsize),
            available_bytes: space.f_bavail.saturating_mul(space.f_frsize),
            available_files: (space.f_files > 0).then_some(space.f_favail),
        })
    }
}
