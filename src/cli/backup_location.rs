//! Where a backup is kept: in a file, in a bucket, or wherever a pipe leads.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use bytes::{Buf, Bytes};
use fanfs_control::Bucket;
use fanfs_remote::{Buckets, Prefix, request};
use object_store::path::Path as Key;
use object_store::{Error, MultipartUpload, ObjectMeta, ObjectStoreExt, PutMode};
use tokio::runtime::Handle;

/// The size of a part of an upload. S3 takes 10,000, so a backup in a bucket can have 312 GiB.
const PART_BYTES: usize = 32 << 20;
const RANGE_BYTES: u64 = 8 << 20;

pub enum Location {
    File(PathBuf),
    /// Standard output for a backup, and standard input for a restore.
    Pipe,
    /// A key in a bucket, which is the prefix's root.
    Key(Prefix),
}

async fn head(key: &Prefix) -> anyhow::Result<Option<ObjectMeta>> {
    let look = async {
        match key.store.head(&key.root).await {
            Err(Error::NotFound { .. }) => Ok(None),
            found => found.map(Some),
        }
    };
    request(0, look).await
}

impl Location {
    /// The location that `name` stands for. `bucket` is its bucket, if it is a URL.
    pub fn new(name: &Path, bucket: Option<Bucket>) -> anyhow::Result<Self> {
        let Some(bucket) = bucket else {
            return Ok(if name == Path::new("-") { Self::Pipe } else { Self::File(name.into()) });
        };
        let key = Buckets::from_environment().open(&bucket)?;
        let is_key = key.root != Key::default() && !bucket.url.ends_with('/');
        ensure!(is_key, "{:?} names no key; write it like s3://bucket/monday.fanfs", bucket.url);
        Ok(Self::Key(key))
    }

    /// Begins to write a backup, and fails if something is there already.
    pub async fn create(&self) -> anyhow::Result<Sink<'_>> {
        const EXISTS: &str = "exists; a backup replaces nothing";
        Ok(match self {
            Self::File(file) => {
                ensure!(file.symlink_metadata().is_err(), "{file:?} {EXISTS}");
                let mut partial = file.clone().into_os_string();
                partial.push(format!(".{}.partial", std::process::id()));
                // It holds every name, and the key to file handles.
                let out = File::options().write(true).create_new(true).mode(0o600).open(&partial);
                let out = out.with_context(|| format!("cannot create {partial:?}"))?;
                Sink::File { out, partial: partial.into(), file }
            }
            Self::Pipe => {
                ensure!(!io::stdout().is_terminal(), "a backup is not text; send it to a pipe or a file");
                Sink::Pipe
            }
            Self::Key(key) => {
                ensure!(head(key).await?.is_none(), "the key {:?} {EXISTS}", key.root.as_ref());
                Sink::Key { key, part: Vec::new(), upload: None }
            }
        })
    }

    /// Opens a backup, and gives its length, or 0 if that is unknown. The calling thread must be free to block.
    pub fn open(&self, network: &Handle) -> anyhow::Result<(Box<dyn Read>, u64)> {
        Ok(match self {
            Self::File(file) => {
                let input = File::open(file)?;
                let length = input.metadata()?.len();
                (Box::new(input), length)
            }
            Self::Pipe => {
                ensure!(!io::stdin().is_terminal(), "standard input is a terminal; pipe the backup in");
                (Box::new(io::stdin()), 0)
            }
            Self::Key(key) => {
                let (key, network) = (key.clone(), network.clone());
                let asked = key.clone();
                let object = wait_on(&network, async move { head(&asked).await })?;
                let length = object.context("there is no such key")?.size;
                (Box::new(Download { key, network, next: 0, length, fetched: Bytes::new() }), length)
            }
        })
    }
}

/// Runs `work` on another runtime's threads, since the caller may be inside one of its own.
fn wait_on<T: Send + 'static>(network: &Handle, work: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = std::sync::mpsc::sync_channel(1);
    network.spawn(async move { sender.send(work.await) });
    receiver.recv().expect("the runtime outlives its callers")
}

/// Reads a key range by range. The backup's chained hashes show it if the key is replaced meanwhile.
struct Download {
    key: Prefix,
    network: Handle,
    next: u64,
    length: u64,
    fetched: Bytes,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.fetched.is_empty() && self.next < self.length {
            let (key, range) = (self.key.clone(), self.next..self.length.min(self.next + RANGE_BYTES));
            self.next = range.end;
            let answer = wait_on(&self.network, async move { key.get(&key.root, range, None).await });
            self.fetched = answer.map_err(io::Error::other)?.0;
        }
        (&mut self.fetched).reader().read(buffer)
    }
}

/// A backup that is being written. In a file or a bucket it appears only when it is finished.
pub enum Sink<'a> {
    File { out: File, partial: PathBuf, file: &'a Path },
    Pipe,
    Key { key: &'a Prefix, part: Vec<u8>, upload: Option<Box<dyn MultipartUpload>> },
}

impl Sink<'_> {
    pub async fn write(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        match self {
            Self::File { out, .. } => out.write_all(bytes)?,
            Self::Pipe => io::stdout().write_all(bytes)?,
            Self::Key { key, part, upload } => {
                part.extend_from_slice(bytes);
                // Some servers insist that all parts but the last are of one size.
                while part.len() > PART_BYTES {
                    let upload = match upload {
                        Some(upload) => upload,
                        None => upload.insert(request(0, key.store.put_multipart(&key.root)).await?),
                    };
                    let rest = part.split_off(PART_BYTES);
                    request(PART_BYTES as u64, upload.put_part(std::mem::replace(part, rest).into())).await?;
                }
            }
        }
        Ok(())
    }

    pub async fn finish(&mut self) -> anyhow::Result<()> {
        match self {
            Self::File { out, partial, file } => {
                // A rename would replace a file that has appeared meanwhile, and NFS has no rename that does not.
                out.sync_all().and_then(|()| fs::hard_link(&partial, &file))?;
                fs::remove_file(partial)?;
                let directory = std::path::absolute(file)?.with_file_name("");
                File::open(directory)
                    .and_then(|directory| directory.sync_all())
                    .context("cannot sync the directory")
            }
            Self::Pipe => Ok(io::stdout().flush()?),
            Self::Key { key, part, upload: None } => {
                let put = key.store.put_opts(&key.root, std::mem::take(part).into(), PutMode::Create.into());
                request(PART_BYTES as u64, put).await.map(drop)
            }
            Self::Key { key, part, upload: Some(upload) } => {
                request(PART_BYTES as u64, upload.put_part(std::mem::take(part).into())).await?;
                ensure!(
                    head(key).await?.is_none(),
                    "the key has appeared meanwhile; a backup replaces nothing"
                );
                request(PART_BYTES as u64, upload.complete()).await.map(drop)
            }
        }
    }

    /// Removes what has been written, as far as that can be done.
    pub async fn abandon(self) {
        match self {
            Self::File { partial, .. } => _ = fs::remove_file(partial),
            Self::Key { upload: Some(mut upload), .. } => _ = request(0, upload.abort()).await,
            Self::Pipe | Self::Key { upload: None, .. } => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use fanfs_remote::memory::MemoryBucket;

    use super::*;

    #[test]
    fn a_key_of_any_size_comes_back_and_is_not_replaced() {
        let (network, bucket) = (tokio::runtime::Runtime::new().unwrap(), MemoryBucket::default());
        for length in [1, PART_BYTES, 2 * PART_BYTES + 1] {
            let url = format!("s3://cold/backups/{length}");
            let location = Location::Key(Buckets::from(&bucket).open(&Bucket::at(url)).unwrap());
            let data = b"seventeen letters".repeat(length / 17 + 1)[..length].to_vec();
            network.block_on(async {
                let mut sink = location.create().await.unwrap();
                for piece in data.chunks(5 << 20) {
                    sink.write(piece).await.unwrap();
                }
                assert!(location.create().await.is_ok(), "it has appeared before its end");
                sink.finish().await.unwrap();
                assert!(location.create().await.is_err_and(|error| error.to_string().contains("exists")));
            });
            let mut read = Vec::new();
            location.open(network.handle()).unwrap().0.read_to_end(&mut read).unwrap();
            assert!(read == data);
        }
    }
}
