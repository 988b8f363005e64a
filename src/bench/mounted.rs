//! A directory of any mounted file system. Each operation in flight takes a thread.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use fanfs_xdr::nfs4::FileType;
use rustix::fs::{Advice, AtFlags, CWD, OFlags, StatxFlags, fadvise, statx};
use rustix::io::Errno;

use super::client::{Intent, Stat};

/// The alignment that `O_DIRECT` needs, of lengths and addresses.
const ALIGNMENT: usize = 4096;

async fn blocking<T: Send + 'static>(call: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(call).await?
}

fn stat_of(metadata: &fs::Metadata) -> Stat {
    Stat {
        kind: if metadata.is_dir() { FileType::Directory } else { FileType::Regular },
        size: metadata.len(),
    }
}

/// Asks the server for a file's attributes, whatever this machine has cached.
pub async fn stat(path: PathBuf) -> io::Result<Stat> {
    blocking(move || {
        let found = statx(CWD, &path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)?;
        let is_directory = rustix::fs::FileType::from_raw_mode(found.stx_mode.into()).is_dir();
        Ok(Stat {
            kind: if is_directory { FileType::Directory } else { FileType::Regular },
            size: found.stx_size,
        })
    })
    .await
}

pub async fn make_directory(path: PathBuf) -> io::Result<()> {
    blocking(move || fs::create_dir(path)).await
}

pub async fn remove(path: PathBuf, kind: FileType) -> io::Result<()> {
    blocking(move || if kind == FileType::Directory { fs::remove_dir(path) } else { fs::remove_file(path) })
        .await
}

pub async fn list(directory: Arc<Path>, mut visit: impl FnMut(&[u8], Stat)) -> io::Result<()> {
    let entry = |entry: fs::DirEntry| Ok((entry.file_name(), stat_of(&entry.metadata()?)));
    let read = move || {
        // An NFS client keeps a listing in the directory's pages.
        fadvise(fs::File::open(&directory)?, 0, None, Advice::DontNeed)?;
        fs::read_dir(directory)?.map(|found| entry(found?)).collect()
    };
    let entries: Vec<_> = blocking(read).await?;
    for (name, stat) in entries {
        visit(name.as_bytes(), stat);
    }
    Ok(())
}

pub struct File {
    file: Arc<fs::File>,
    intent: Intent,
    pub stat: Stat,
}

impl File {
    pub async fn open(path: PathBuf, intent: Intent) -> io::Result<Self> {
        blocking(move || {
            let writes = matches!(intent, Intent::Write | Intent::Create);
            let open = |flags: OFlags| {
                OpenOptions::new()
                    .read(!writes)
                    .write(writes)
                    .create(writes)
                    .custom_flags(flags.bits() as i32)
                    .open(&path)
            };
            let file = match open(if intent == Intent::ReadDirect { OFlags::DIRECT } else { OFlags::empty() })
            {
                // The file system has no direct I/O.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => open(OFlags::empty())?,
                file => file?,
            };
            if !writes {
                // A real data set is far larger than this machine's memory.
                fadvise(&file, 0, None, Advice::DontNeed)?;
            }
            Ok(Self { stat: stat_of(&file.metadata()?), file: Arc::new(file), intent })
        })
        .await
    }

    pub async fn read(&self, offset: u64, count: u32) -> io::Result<Bytes> {
        let (file, count) = (self.file.clone(), count as usize);
        let span = if self.intent == Intent::ReadDirect { count.next_multiple_of(ALIGNMENT) } else { count };
        blocking(move || {
            let mut buffer = vec![0; span + ALIGNMENT];
            let start = buffer.as_ptr().align_offset(ALIGNMENT);
            let length = file.read_at(&mut buffer[start..][..span], offset)?.min(count);
            Ok(Bytes::from(buffer).slice(start..start + length))
        })
        .await
    }

    pub async fn write(&self, offset: u64, data: Bytes) -> io::Result<()> {
        let file = self.file.clone();
        blocking(move || file.write_all_at(&data, offset)).await
    }

    /// Closes the file. What was written is durable afterwards.
    pub async fn close(self) -> io::Result<()> {
        let Self { file, intent, .. } = self;
        blocking(move || {
            let file = file;
            if intent == Intent::Write { file.sync_all() } else { Ok(()) }
        })
        .await
    }
}
