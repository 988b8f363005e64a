//! What each workload does.
//!
//! Those that change files do a fixed amount of work, so that all servers hold the same data
//! afterwards. Those that only read run for a fixed time.

use std::ops::Range;

use anyhow::{Context, bail, ensure};
use fanfs_xdr::nfs4::{FileType, Stability};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::catalogue::{FileSet, RANDOM_BLOCK_BYTES, Workload};
use super::client::{Intent, Stat};
use super::driver::{Driver, Limit, Tally, Turn};
use super::pattern::Pattern;
use super::target::{Directory, File};
use super::{Arguments, LARGE_BLOCK_BYTES};

/// The reads in flight within one file, as a client's readahead would have them.
const READS_PER_FILE: u64 = 4;

fn file_name(number: u64) -> String {
    format!("file-{number:08}")
}

fn file_number(name: &[u8]) -> Option<usize> {
    str::from_utf8(name.strip_prefix(b"file-")?).ok()?.parse().ok()
}

/// One set of files, and the ways to work on it.
pub struct Job<'a> {
    pub arguments: &'a Arguments,
    pub driver: &'a Driver,
    pub pattern: &'a Pattern,
    pub directory: Directory<'a>,
    pub files: FileSet,
    pub depth: u64,
}

impl<'a> Job<'a> {
    pub async fn run(&self, workload: Workload) -> anyhow::Result<Tally> {
        let (FileSet { count, file_bytes, .. }, depth) = (self.files, self.depth);
        match workload {
            Workload::Write | Workload::SmallWrite | Workload::Create | Workload::Checkpoint => {
                self.make().await
            }
            Workload::Read => {
                let blocks = file_bytes.div_ceil(LARGE_BLOCK_BYTES);
                self.read_shared(LARGE_BLOCK_BYTES, |index| index % blocks).await
            }
            Workload::RandomRead => {
                let blocks = file_bytes.div_ceil(RANDOM_BLOCK_BYTES);
                self.read_shared(RANDOM_BLOCK_BYTES, |_| rand::random_range(0..blocks)).await
            }
            Workload::SmallRead
            | Workload::Unet3d
            | Workload::Resnet50
            | Workload::Cosmoflow
            | Workload::Retinanet => {
                self.read_whole(workload.model().map_or(LARGE_BLOCK_BYTES, |model| model.read_bytes)).await
            }
            Workload::Stat => {
                let stat = async |lane| self.stat(lane, rand::random_range(0..count)).await.map(|()| 1);
                self.driver.drive(depth, self.reading(count), async |turn| stat(turn.lane).await).await
            }
            Workload::List => {
                self.driver
                    .drive(depth, self.reading(1), async |turn| self.list(turn.lane, count).await)
                    .await
            }
            Workload::Remove => {
                let remove = async |lane, name: String| {
                    self.directory.remove(lane, &name, FileType::Regular).await.context(name).map(|()| 1)
                };
                let limit = Limit::operations(count);
                let tally = self
                    .driver
                    .drive(depth, limit, async |turn| remove(turn.lane, file_name(turn.index)).await);
                let tally = tally.await?;
                self.list(0, 0).await.map(|_| tally)
            }
        }
    }

    /// The limit of a workload that only reads. `pass` operations read everything once.
    fn reading(&self, pass: u64) -> Limit {
        Limit { operations: self.arguments.once.then_some(pass), time: Some(self.arguments.duration) }
    }

    fn check_stat(&self, stat: Stat) -> anyhow::Result<()> {
        let size = self.files.file_bytes;
        ensure!(
            stat == Stat { kind: FileType::Regular, size },
            "expected a file of {size} bytes, found {stat:?}"
        );
        Ok(())
    }

    /// Opens each file for its lane, and closes them all whatever becomes of `work`.
    async fn with_files<T>(
        &self,
        wanted: impl Iterator<Item = (u64, u64)>,
        intent: Intent,
        work: impl AsyncFnOnce(&[File<'a>]) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let open = async |(lane, number)| {
            let name = file_name(number);
            self.directory.open(lane, &name, intent).await.context(name)
        };
        let (mut files, mut failure) = (Vec::new(), None);
        for opened in join_all(wanted.map(&open)).await {
            opened.map_or_else(|error| failure = Some(error), |file| files.push(file));
        }
        let outcome = match failure {
            None => work(&files).await,
            Some(error) => Err(error),
        };
        let closed: anyhow::Result<()> =
            join_all(files.into_iter().map(File::close)).await.into_iter().collect();
        outcome.and_then(|value| closed.map(|()| value))
    }

    /// Does what `with_files` does, for one file.
    async fn with_file<T>(
        &self,
        (lane, number): (u64, u64),
        intent: Intent,
        work: impl AsyncFnOnce(&File<'a>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let name = file_name(number);
        let file = self.directory.open(lane, &name, intent).await.with_context(|| name.clone())?;
        let outcome = work(&file).await.context(name);
        let closed = file.close().await;
        outcome.and_then(|value| closed.map(|()| value))
    }

    pub async fn make(&self) -> anyhow::Result<Tally> {
        let FileSet { count, file_bytes, .. } = self.files;
        if file_bytes > LARGE_BLOCK_BYTES && count <= self.depth {
            return self.write_side_by_side().await;
        }
        let intent = if file_bytes == 0 { Intent::Create } else { Intent::Write };
        let make = async |lane, number| {
            let fill = async |file: &File| {
                for offset in (0..file_bytes).step_by(LARGE_BLOCK_BYTES as usize) {
                    self.write_block(file, number, offset).await?;
                }
                if file_bytes == 0 { self.check_stat(file.stat()).map(|()| 1) } else { Ok(file_bytes) }
            };
            self.with_file((lane, number), intent, fill).await
        };
        self.driver
            .drive(self.depth, Limit::operations(count), async |turn| make(turn.lane, turn.index).await)
            .await
    }

    async fn write_side_by_side(&self) -> anyhow::Result<Tally> {
        let FileSet { count, file_bytes, .. } = self.files;
        let limit = Limit::operations(count * file_bytes.div_ceil(LARGE_BLOCK_BYTES));
        let write = async |files: &[File]| {
            let block = async |index: u64| {
                let (number, offset) = (index % count, index / count * LARGE_BLOCK_BYTES);
                self.write_block(&files[number as usize], number, offset).await
            };
            self.driver.drive(self.depth, limit, async |turn| block(turn.index).await).await
        };
        let tally = self.with_files((0..count).map(|number| (number, number)), Intent::Write, write).await?;
        self.stat(0, count - 1).await.map(|()| tally)
    }

    async fn write_block(&self, file: &File<'_>, number: u64, offset: u64) -> anyhow::Result<u64> {
        let count = LARGE_BLOCK_BYTES.min(self.files.file_bytes - offset);
        // Linux asks for FILE_SYNC when a flush fits one WRITE.
        let stable = if count == self.files.file_bytes { Stability::FileSync } else { Stability::Unstable };
        file.write(offset, self.pattern.block(number, offset, count as usize), stable).await.map(|()| count)
    }

    async fn read_and_check(&self, file: &File<'_>, number: u64, bytes: Range<u64>) -> anyhow::Result<u64> {
        let (mut offset, end) = (bytes.start, bytes.end.min(self.files.file_bytes));
        while offset < end {
            let data = file.read(offset, (end - offset) as u32).await?;
            ensure!(!data.is_empty(), "the file ends early, at byte {offset}");
            ensure!(
                data.len() as u64 <= end - offset,
                "a READ at byte {offset} gave more than was asked for"
            );
            let check = if self.arguments.spot_check { Pattern::spot_check } else { Pattern::check };
            check(self.pattern, number, offset, &data)?;
            offset += data.len() as u64;
        }
        Ok(end - bytes.start)
    }

    /// Has every client read the one file. `choose` gives an operation's block, from the operation's index.
    async fn read_shared(&self, block_bytes: u64, choose: impl Fn(u64) -> u64) -> anyhow::Result<Tally> {
        let limit = self.reading(self.files.file_bytes.div_ceil(block_bytes));
        let read = async |files: &[File]| {
            self.check_stat(files[0].stat())?;
            let block = async |lane: u64, offset| {
                self.read_and_check(&files[lane as usize % files.len()], 0, offset..offset + block_bytes)
                    .await
            };
            self.driver
                .drive(self.depth, limit, async |turn| {
                    block(turn.lane, choose(turn.index) * block_bytes).await
                })
                .await
        };
        let lanes = 0..self.depth.min(self.directory.client_count());
        self.with_files(lanes.map(|lane| (lane, 0)), Intent::ReadDirect, read).await
    }

    /// Reads whole files, as a data loader's workers do. Each lane has files of its own, so that none is open twice.
    async fn read_whole(&self, read_bytes: u64) -> anyhow::Result<Tally> {
        let FileSet { count, file_bytes, .. } = self.files;
        let depth = self.depth.min(count);
        let read = async |lane, number| {
            let read_all = async |file: &File| {
                self.check_stat(file.stat())?;
                let block = |offset| self.read_and_check(file, number, offset..offset + read_bytes);
                if file_bytes <= read_bytes {
                    return block(0).await;
                }
                let blocks = stream::iter((0..file_bytes).step_by(read_bytes as usize)).map(block);
                let blocks = blocks.buffer_unordered(READS_PER_FILE as usize);
                blocks.fold(Ok(0), async |sum: anyhow::Result<u64>, bytes| Ok(sum? + bytes?)).await
            };
            self.with_file((lane, number), Intent::Read, read_all).await
        };
        let own_file = |lane: u64, round: u64| lane + round % (count - lane).div_ceil(depth) * depth;
        let limit = self.reading(count);
        let number =
            |turn: Turn| if self.arguments.once { turn.index } else { own_file(turn.lane, turn.round) };
        self.driver.drive(depth, limit, async |turn| read(turn.lane, number(turn)).await).await
    }

    async fn stat(&self, lane: u64, number: u64) -> anyhow::Result<()> {
        let name = file_name(number);
        self.directory.stat(lane, &name).await.and_then(|stat| self.check_stat(stat)).context(name)
    }

    /// Checks that the directory holds the first `count` files, each once, and nothing else.
    async fn list(&self, lane: u64, count: u64) -> anyhow::Result<u64> {
        let (mut seen, mut stranger) = (vec![false; count as usize], None);
        let visit = |name: &[u8], stat| match file_number(name).and_then(|number| seen.get_mut(number)) {
            Some(seen @ false) if self.check_stat(stat).is_ok() => *seen = true,
            _ => stranger = Some((String::from_utf8_lossy(name).into_owned(), stat)),
        };
        self.directory.list(lane, visit).await?;
        if let Some((name, stat)) = stranger {
            bail!("the listing has a wrong or repeated entry: {name:?}, {stat:?}");
        }
        if let Some(missing) = seen.iter().position(|seen| !seen) {
            bail!("the listing lacks {}", file_name(missing as u64));
        }
        Ok(count)
    }
}
