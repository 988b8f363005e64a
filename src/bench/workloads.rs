//! The workloads, and the three sets of files that they work on.
//!
//! Those that change files do a fixed amount of work, so that all servers hold the same data
//! afterwards. Those that only read run for a fixed time.

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::client::{Client, File, Intent, Stat};
use super::driver::{Limit, Tally, drive};
use super::pattern::Pattern;
use super::{Arguments, LARGE_BLOCK_BYTES};
use crate::xdr::nfs4::{FileHandle, FileType, Stability};

const RANDOM_BLOCK_BYTES: u64 = 4 * 1024;
/// About the mean size of an ImageNet picture.
const SMALL_FILE_BYTES: u64 = 110 * 1024;
const LARGE_FILE_NAME: &str = "large";
/// The large file's number in the pattern, which no small file has.
const LARGE_FILE: u64 = 1_000_000;

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// Write a large file in 1 MiB blocks; the time includes its commit
    Write,
    /// Read the large file in 1 MiB blocks
    Read,
    /// Read 4 KiB blocks of the large file at random
    RandomRead,
    /// Create, write, sync and close files of 110 KiB
    SmallWrite,
    /// Open, read and close those files
    SmallRead,
    /// Create and close empty files in one folder
    Create,
    /// Look up those files at random, with their attributes
    Stat,
    /// List their folder, with attributes
    List,
    /// Remove them
    Remove,
}

impl Workload {
    /// The workload that makes this one's files.
    pub fn needs(self) -> Option<Self> {
        match self {
            Self::Write | Self::SmallWrite | Self::Create => None,
            Self::Read | Self::RandomRead => Some(Self::Write),
            Self::SmallRead => Some(Self::SmallWrite),
            Self::Stat | Self::List | Self::Remove => Some(Self::Create),
        }
    }

    fn default_depth(self) -> u64 {
        match self {
            Self::Write | Self::Read => 16,
            // An operation is a whole listing; a few at once keep both sides busy.
            Self::List => 4,
            _ => 64,
        }
    }

    /// The unit of the rate, and how much of [`Tally::work`] makes one.
    pub fn unit(self) -> (&'static str, u64) {
        match self {
            Self::Write | Self::Read => ("MiB", 1 << 20),
            Self::RandomRead => ("reads", RANDOM_BLOCK_BYTES),
            Self::List => ("entries", 1),
            _ => ("files", 1),
        }
    }
}

fn file_name(number: u64) -> String {
    format!("file-{number:08}")
}

fn file_number(name: &[u8]) -> Option<usize> {
    str::from_utf8(name.strip_prefix(b"file-")?).ok()?.parse().ok()
}

fn check_stat(stat: Stat, size: u64) -> anyhow::Result<()> {
    ensure!(
        stat == Stat { kind: FileType::Regular, size },
        "expected a file of {size} bytes, found {stat:?}"
    );
    Ok(())
}

pub struct Bench<'a> {
    client: &'a Client,
    arguments: &'a Arguments,
    interrupted: &'a CancellationToken,
    pattern: Pattern,
    /// Holds the large file and the other two folders.
    top: FileHandle,
    small: FileHandle,
    empty: FileHandle,
}

impl<'a> Bench<'a> {
    pub async fn new(
        client: &'a Client,
        arguments: &'a Arguments,
        interrupted: &'a CancellationToken,
        top: FileHandle,
    ) -> anyhow::Result<Self> {
        let small = client.make_folder(&top, "small").await?;
        let empty = client.make_folder(&top, "empty").await?;
        Ok(Self {
            client,
            arguments,
            interrupted,
            pattern: Pattern::new(&mut rand::rng()),
            top,
            small,
            empty,
        })
    }

    pub fn depth(&self, workload: Workload) -> u64 {
        let depth = self.arguments.depth.unwrap_or(workload.default_depth());
        if workload == Workload::SmallRead { depth.min(self.arguments.small_files) } else { depth }
    }

    pub async fn run(&self, workload: Workload) -> anyhow::Result<Tally> {
        let Arguments { size, small_files, files, duration, .. } = *self.arguments;
        let (depth, timed, stop) = (self.depth(workload), Limit::Time(duration), self.interrupted);
        match workload {
            Workload::Write => self.write_large(depth).await,
            Workload::Read => {
                let blocks = size.div_ceil(LARGE_BLOCK_BYTES);
                self.read_large(depth, LARGE_BLOCK_BYTES, |index| index % blocks).await
            }
            Workload::RandomRead => {
                let blocks = size.div_ceil(RANDOM_BLOCK_BYTES);
                self.read_large(depth, RANDOM_BLOCK_BYTES, |_| rand::random_range(0..blocks)).await
            }
            Workload::SmallWrite => {
                drive(depth, Limit::Operations(small_files), stop, async |turn| {
                    self.write_small(turn.index).await
                })
                .await
            }
            Workload::SmallRead => {
                // Each lane has files of its own, so that none is open twice.
                drive(depth, timed, stop, async |turn| {
                    let own_files = (small_files - turn.lane).div_ceil(depth);
                    self.read_small(turn.lane + turn.round % own_files * depth).await
                })
                .await
            }
            Workload::Create => {
                drive(depth, Limit::Operations(files), stop, async |turn| self.create(turn.index).await).await
            }
            Workload::Stat => {
                drive(depth, timed, stop, async |_| self.stat(rand::random_range(0..files)).await).await
            }
            Workload::List => drive(depth, timed, stop, async |_| self.list(files).await).await,
            Workload::Remove => {
                let tally =
                    drive(depth, Limit::Operations(files), stop, async |turn| self.remove(turn.index).await)
                        .await?;
                self.list(0).await?;
                Ok(tally)
            }
        }
    }

    /// Closes the file whatever becomes of `work`.
    async fn with_file<T>(
        &self,
        folder: &FileHandle,
        name: &str,
        intent: Intent,
        work: impl AsyncFnOnce(&File) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let outcome = async {
            let file = self.client.open(folder, name, intent).await?;
            let (outcome, closed) = (work(&file).await, file.close().await);
            outcome.and_then(|value| Ok(closed.map(|()| value)?))
        };
        outcome.await.with_context(|| name.to_owned())
    }

    async fn read_and_check(
        &self,
        file: &File<'_>,
        number: u64,
        start: u64,
        end: u64,
    ) -> anyhow::Result<u64> {
        let mut offset = start;
        while offset < end {
            let data = file.read(offset, (end - offset) as u32).await?;
            ensure!(!data.is_empty(), "the file ends early, at byte {offset}");
            ensure!(
                data.len() as u64 <= end - offset,
                "a READ at byte {offset} gave more than was asked for"
            );
            self.pattern.check(number, offset, &data)?;
            offset += data.len() as u64;
        }
        Ok(end - start)
    }

    async fn write_large(&self, depth: u64) -> anyhow::Result<Tally> {
        let size = self.arguments.size;
        let tally = self.with_file(&self.top, LARGE_FILE_NAME, Intent::Write, async |file| {
            drive(
                depth,
                Limit::Operations(size.div_ceil(LARGE_BLOCK_BYTES)),
                self.interrupted,
                async |turn| {
                    let offset = turn.index * LARGE_BLOCK_BYTES;
                    let count = LARGE_BLOCK_BYTES.min(size - offset);
                    file.write(
                        offset,
                        self.pattern.block(LARGE_FILE, offset, count as usize),
                        Stability::Unstable,
                    )
                    .await?;
                    Ok(count)
                },
            )
            .await
        });
        let tally = tally.await?;
        check_stat(self.client.lookup(&self.top, LARGE_FILE_NAME).await?.1, size)?;
        Ok(tally)
    }

    /// `choose` gives the block that an operation reads, from the operation's index.
    async fn read_large(
        &self,
        depth: u64,
        block_bytes: u64,
        choose: impl Fn(u64) -> u64,
    ) -> anyhow::Result<Tally> {
        let Arguments { size, duration, .. } = *self.arguments;
        self.with_file(&self.top, LARGE_FILE_NAME, Intent::Read, async |file| {
            check_stat(file.stat, size)?;
            drive(depth, Limit::Time(duration), self.interrupted, async |turn| {
                let offset = choose(turn.index) * block_bytes;
                self.read_and_check(file, LARGE_FILE, offset, size.min(offset.saturating_add(block_bytes)))
                    .await
            })
            .await
        })
        .await
    }

    /// Linux asks for FILE_SYNC when a flush fits one WRITE.
    async fn write_small(&self, number: u64) -> anyhow::Result<u64> {
        let data = self.pattern.block(number, 0, SMALL_FILE_BYTES as usize);
        self.with_file(&self.small, &file_name(number), Intent::Write, async |file| {
            file.write(0, data, Stability::FileSync).await?;
            file.sync().await?;
            Ok(1)
        })
        .await
    }

    async fn read_small(&self, number: u64) -> anyhow::Result<u64> {
        self.with_file(&self.small, &file_name(number), Intent::Read, async |file| {
            check_stat(file.stat, SMALL_FILE_BYTES)?;
            self.read_and_check(file, number, 0, SMALL_FILE_BYTES).await.map(|_| 1)
        })
        .await
    }

    async fn create(&self, number: u64) -> anyhow::Result<u64> {
        let check = async |file: &File| check_stat(file.stat, 0).map(|()| 1);
        self.with_file(&self.empty, &file_name(number), Intent::Create, check).await
    }

    async fn stat(&self, number: u64) -> anyhow::Result<u64> {
        let name = file_name(number);
        let checked = async { check_stat(self.client.lookup(&self.empty, &name).await?.1, 0) };
        checked.await.context(name).map(|()| 1)
    }

    /// Checks that the folder holds the first `files` empty files, each once, and nothing else.
    async fn list(&self, files: u64) -> anyhow::Result<u64> {
        let (mut seen, mut stranger) = (vec![false; files as usize], None);
        let visit = |name: &[u8], stat| match file_number(name).and_then(|number| seen.get_mut(number)) {
            Some(seen @ false) if check_stat(stat, 0).is_ok() => *seen = true,
            _ => stranger = Some((String::from_utf8_lossy(name).into_owned(), stat)),
        };
        self.client.list(&self.empty, visit).await?;
        if let Some((name, stat)) = stranger {
            bail!("the listing has a wrong or repeated entry: {name:?}, {stat:?}");
        }
        if let Some(missing) = seen.iter().position(|seen| !seen) {
            bail!("the listing lacks {}", file_name(missing as u64));
        }
        Ok(files)
    }

    async fn remove(&self, number: u64) -> anyhow::Result<u64> {
        let name = file_name(number);
        self.client.remove(&self.empty, &name).await.context(name).map(|()| 1)
    }
}
