//! Walks a tree by asking the metadata server, has [`read`] fetch each file from the data servers, and hands it to
//! a [`Target`]: a [`directory`] or a [`bucket`].

mod acl;
mod bucket;
mod directory;
mod read;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use fanfs_control::import::{
    Export, ExportReply, Exported, Gate, Item, Listed, Outside, ProblemKind, TransferReport, below,
};
use fanfs_control::{NoHandler, Progress, Source};
use fanfs_layout::FileId;
use fanfs_remote::Buckets;
use fanfs_rt::rng::HashMap;
use futures_util::stream::{self, Stream, StreamExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::read::{Changed, Piece, Reader};
use crate::cli::cluster::{Options, connect};
use crate::cli::output::{plain, size};
use crate::cli::path::{from_root, in_namespace, real_path};
use crate::cli::progress::Display;

const FILES_AT_A_TIME: usize = 64;
/// How often a file that changes while it is read is begun again.
const ATTEMPTS_MAX: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Absent,
    /// The target has the same file, by its kind, size and mtime.
    Same,
    Different,
}

/// A name in the target.
struct Spot<'a, F> {
    directory: &'a F,
    listed: &'a Listed,
    presence: Presence,
}

/// Messages about what could not be preserved of an item that was written.
type Warnings = Vec<String>;

trait Target {
    type Directory;
    /// Whether the target has directories, hard links and holes.
    const IS_FILE_SYSTEM: bool;

    /// Opens or makes a directory, and says whether it is new.
    async fn enter(&self, parent: &Self::Directory, name: &Bytes) -> anyhow::Result<(Self::Directory, bool)>;
    /// Makes the directory keep out all whom `item` does, before anything is written there. If it may not be changed,
    /// this gives the gate that each of its entries has to keep.
    async fn close_gate(&self, directory: &Self::Directory, item: &Item) -> anyhow::Result<Option<Gate>>;
    /// Finishes a directory, once all that is in it has been written.
    async fn leave(&self, directory: Self::Directory, item: Item, is_empty: bool)
    -> anyhow::Result<Warnings>;
    async fn presence(
        &self,
        directory: &Self::Directory,
        name: &Bytes,
        item: &Item,
    ) -> anyhow::Result<Presence>;
    /// Narrows the permissions of a file that is there with the same bytes, but may let in people whom `item` has since
    /// shut out.
    async fn tighten(&self, spot: &Spot<'_, Self::Directory>, item: &Item) -> anyhow::Result<Warnings>;
    /// Writes a file. Nothing appears unless `pieces` ends without an error.
    async fn put(
        &self,
        spot: &Spot<'_, Self::Directory>,
        item: &Item,
        pieces: impl Stream<Item = anyhow::Result<Piece>>,
    ) -> anyhow::Result<Warnings>;
    /// Makes another name for what was written to the path `first`.
    async fn link(&self, spot: &Spot<'_, Self::Directory>, first: Bytes) -> anyhow::Result<()>;
}

/// A directory that is being written. Whoever lets go of it last finishes it.
struct Open<F> {
    directory: F,
    path: Bytes,
    /// The directory's attributes, or `None` around a single file.
    item: Option<Item>,
    /// The gates that the directory does not keep, so that each entry has to.
    gates: Vec<Gate>,
}

/// A directory that is being listed.
struct Level<F> {
    open: Arc<Open<F>>,
    file: FileId,
    entries: VecDeque<Listed>,
    next: Option<u64>,
    is_empty: bool,
}

/// Where a file with hard links has been written. The lock is held while that happens.
type FirstName = Arc<tokio::sync::Mutex<Option<Bytes>>>;

struct Exporter<T> {
    reader: Reader,
    target: T,
    overwrites: bool,
    report: Mutex<TransferReport>,
    /// The files with hard links, each with the number of names that have yet to come.
    linked: Mutex<HashMap<FileId, (FirstName, u32)>>,
}

pub fn run(
    path: Bytes,
    mut target: Outside,
    overwrites: bool,
    options: &Options,
) -> anyhow::Result<TransferReport> {
    if let Source::Directory(given) = &mut target.location {
        let named = Path::new(OsStr::from_bytes(given));
        let real = real_path(named).with_context(|| format!("{named:?} leads nowhere"))?;
        // Through a mount of the cluster, an export could go on copying its own copies.
        let is_inside =
            in_namespace(&real, options)?.is_some_and(|inside| inside.starts_with(from_root(&path)));
        ensure!(!is_inside, "{real:?} lies in what is to be exported");
        *given = real.into_os_string().into_vec().into();
    }
    let config = options.config.load()?;
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
        let link = connect(&config, Arc::new(NoHandler)).await?;
        // Without a time limit: it may have to look at every object.
        let (begin, display) = (Export::Begin { path, target }, Display::new()?);
        let checking = || Progress { activity: "checking the target".into(), ..Progress::default() };
        let begun = display.during(link.call(&begin), checking).await;
        display.clear();
        let (top, target, gates) = match begun {
            Ok(ExportReply::Begun { top, target, gates }) => (top, target, gates.0),
            Ok(ExportReply::Failed { reason }) => bail!(plain(&reason)),
            _ => bail!("no active metadata server answers; see `fanfs status`"),
        };
        let reader = Reader::new(link);
        match target {
            Source::Directory(path) => {
                let path = Path::new(OsStr::from_bytes(&path));
                let opened = directory::Disk::open(path, overwrites, top.is_directory);
                let (target, directory) = opened.with_context(|| format!("{path:?}"))?;
                // A special file gets its mode as it is made: chmod would follow a link put in its place.
                rustix::process::umask(rustix::fs::Mode::empty());
                Exporter::new(reader, target, overwrites).finish(top, directory, gates).await
            }
            Source::Prefix(bucket) => {
                let target = bucket::Objects::open(Buckets::from_environment().open(&bucket)?).await;
                let target = target.with_context(|| plain(&bucket.url))?;
                Exporter::new(reader, target, overwrites).finish(top, Bytes::new(), Vec::new()).await
            }
        }
    })
}

impl<T: Target> Exporter<T> {
    fn new(reader: Reader, target: T, overwrites: bool) -> Self {
        Self { reader, target, overwrites, report: Mutex::default(), linked: Mutex::default() }
    }

    /// Exports all that is at or below `top`. `gates` are those of the directories above it.
    async fn finish(
        self,
        top: Listed,
        directory: T::Directory,
        gates: Vec<Gate>,
    ) -> anyhow::Result<TransferReport> {
        let (began, display) = (Instant::now(), Display::new()?);
        let level = if top.is_directory {
            let item = self.look_behind(top.file, &gates, b"").await?.item;
            self.begin_level(directory, Bytes::new(), item, top.file).await?
        } else {
            let open = Open { directory, path: Bytes::new(), item: None, gates };
            Level { entries: [top.clone()].into(), next: None, ..Level::new(open, top.file) }
        };
        let files = stream::unfold(vec![level], |mut levels| async {
            self.next_file(&mut levels).await.map(|file| (file, levels))
        });
        let work =
            files.for_each_concurrent(FILES_AT_A_TIME, async |(open, listed): (Arc<Open<_>>, Listed)| {
                let path = below(&open.path, &listed.name);
                let outcome = self.export_file(&open, &listed, &path).await;
                self.note(&path, outcome);
                self.let_go(open, false).await;
            });
        let news = || {
            let (done, bytes) = (self.report.lock().done(), size(self.reader.bytes_read()));
            Progress { activity: format!("exporting, {done} names and {bytes} so far"), done, total: 0 }
        };
        let outcome = tokio::select! {
            biased;
            () = self.reader.lost() => Err(anyhow!("lost the metadata server; run the command again")),
            () = display.during(work, news) => Ok(()),
        };
        display.clear();
        outcome
            .map(|()| TransferReport { seconds: began.elapsed().as_secs_f64(), ..self.report.into_inner() })
    }

    fn note(&self, path: &[u8], outcome: anyhow::Result<Warnings>) {
        let mut report = self.report.lock();
        match outcome {
            Ok(warnings) if warnings.is_empty() => {}
            Ok(warnings) => report.note(ProblemKind::Warning, path, warnings.join("; ")),
            Err(error) => report.note(ProblemKind::Failed, path, format!("{error:#}")),
        }
    }

    /// The next file, depth first. It makes the directories on its way.
    async fn next_file(
        &self,
        levels: &mut Vec<Level<T::Directory>>,
    ) -> Option<(Arc<Open<T::Directory>>, Listed)> {
        loop {
            let level = levels.last_mut()?;
            match (level.entries.pop_front(), level.next) {
                (Some(listed), _) if !listed.is_directory => return Some((level.open.clone(), listed)),
                (Some(listed), _) => {
                    let path = below(&level.open.path, &listed.name);
                    match self.enter(&level.open, &listed, path.clone()).await {
                        Ok(inner) => levels.push(inner),
                        Err(error) => self.note(&path, Err(error)),
                    }
                }
                (None, Some(after)) => match self.reader.list(level.file, after).await {
                    Ok((entries, next)) => {
                        level.is_empty &= entries.is_empty();
                        level.entries = entries.into();
                        level.next = next;
                    }
                    Err(error) => {
                        level.next = None;
                        self.note(&level.open.path, Err(error));
                    }
                },
                (None, None) => {
                    let Level { open, is_empty, .. } = levels.pop()?;
                    self.let_go(open, is_empty).await;
                }
            }
        }
    }

    /// The file, with no permission that the gates would not let anyone use.
    async fn look_behind(&self, file: FileId, gates: &[Gate], path: &[u8]) -> anyhow::Result<Exported> {
        let mut found = self.reader.look(file).await?;
        let warning = self.reader.confine(&mut found.item, gates).await?;
        self.note(path, Ok(Vec::from_iter(warning)));
        Ok(found)
    }

    async fn begin_level(
        &self,
        directory: T::Directory,
        path: Bytes,
        item: Item,
        file: FileId,
    ) -> anyhow::Result<Level<T::Directory>> {
        let gates = Vec::from_iter(self.target.close_gate(&directory, &item).await?);
        Ok(Level::new(Open { directory, path, item: Some(item), gates }, file))
    }

    async fn enter(
        &self,
        parent: &Open<T::Directory>,
        listed: &Listed,
        path: Bytes,
    ) -> anyhow::Result<Level<T::Directory>> {
        let item = self.look_behind(listed.file, &parent.gates, &path).await?.item;
        let (directory, is_new) = self.target.enter(&parent.directory, &listed.name).await?;
        let level = self.begin_level(directory, path, item, listed.file).await?;
        let report = &mut *self.report.lock();
        *(if is_new { &mut report.added } else { &mut report.unchanged }) += u64::from(T::IS_FILE_SYSTEM);
        Ok(level)
    }

    async fn let_go(&self, open: Arc<Open<T::Directory>>, is_empty: bool) {
        if let Some(Open { directory, path, item: Some(item), .. }) = Arc::into_inner(open) {
            self.note(&path, self.target.leave(directory, item, is_empty).await);
        }
    }

    fn first_name(&self, file: FileId, item: &Item) -> FirstName {
        if item.links < 2 || !T::IS_FILE_SYSTEM {
            return FirstName::default();
        }
        let mut linked = self.linked.lock();
        let (first, left) = linked.remove(&file).unwrap_or((FirstName::default(), item.links));
        if left > 1 {
            linked.insert(file, (first.clone(), left - 1));
        }
        first
    }

    async fn export_file(
        &self,
        Open { directory, gates, .. }: &Open<T::Directory>,
        listed: &Listed,
        path: &Bytes,
    ) -> anyhow::Result<Warnings> {
        let mut found = self.reader.look(listed.file).await?;
        let confined = self.reader.confine(&mut found.item, gates).await?;
        // A name that has to keep a gate cannot share its permissions with one that need not.
        let first =
            if confined.is_none() { self.first_name(listed.file, &found.item) } else { FirstName::default() };
        let mut first = first.lock_owned().await;
        let presence = self.target.presence(directory, &listed.name, &found.item).await?;
        ensure!(
            presence != Presence::Different || self.overwrites,
            "another file is there; --overwrite replaces it"
        );
        let (spot, mut warnings, mut bytes) = (Spot { directory, listed, presence }, Warnings::new(), 0);
        match (presence, first.clone()) {
            (Presence::Same, _) => warnings = self.target.tighten(&spot, &found.item).await?,
            (_, Some(first)) => self.target.link(&spot, first).await?,
            (_, None) => {
                warnings = self.copy(&spot, &mut found, gates).await?;
                if found.is_being_written {
                    warnings.push("a client has it open for writing".into());
                }
                warnings.extend(confined);
                bytes = found.item.size();
            }
        }
        first.get_or_insert_with(|| path.clone());
        let report = &mut *self.report.lock();
        report.bytes = report.bytes.saturating_add(bytes);
        *match presence {
            Presence::Absent => &mut report.added,
            Presence::Same => &mut report.unchanged,
            Presence::Different => &mut report.updated,
        } += 1;
        Ok(warnings)
    }

    async fn copy(
        &self,
        spot: &Spot<'_, T::Directory>,
        found: &mut Exported,
        gates: &[Gate],
    ) -> anyhow::Result<Warnings> {
        let file = spot.listed.file;
        for _ in 0..ATTEMPTS_MAX {
            let pieces = self.reader.pieces(file, found, T::IS_FILE_SYSTEM);
            let error = match self.target.put(spot, &found.item, pieces).await {
                Ok(warnings) => return Ok(warnings),
                Err(error) => error,
            };
            let now = self.reader.look(file).await?;
            if now.version == found.version && !error.is::<Changed>() {
                return Err(error);
            }
            *found = now;
            self.reader.confine(&mut found.item, gates).await?;
        }
        bail!("it kept changing while it was read; export a snapshot instead")
    }
}

impl<F> Level<F> {
    fn new(open: Open<F>, file: FileId) -> Self {
        Self { open: Arc::new(open), file, entries: VecDeque::new(), next: Some(0), is_empty: true }
    }
}
