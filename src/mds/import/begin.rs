//! The start of an import: checking the source on every data server, and finding or making its job.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use fanfs_control::import::{
    Child, Cursor, Gate, ImportQuery, Item, ProblemKind, Question, ScanReply, Scanned, TransferReport,
};
use fanfs_control::{Link, Source};
use fanfs_layout::{FileId, NamespacePath};
use fanfs_rt::clock;
use futures_util::future::try_join_all;

use super::ledger::{Job, Ledger};
use super::merge::{Merge, Outcome, Place};
use super::quoted;
use super::run::Run;
use super::run::scanner::{DataServer, Scanner, UNEXPECTED, ask, check_on};
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::{self, Body, Caller, Changes, Name};
use crate::tasks::Meter;
use crate::volume::ROOT;

/// So many of the source's first names are looked for on the other data servers.
const SAMPLE_NAMES: usize = 16;
const ROWS_PER_TURN: usize = 1024;
/// A bucket's permissions do not say who its readers are here, so its objects are their owner's alone.
const OBJECT_MODE: u32 = 0o600;
const OTHERS_READ: u32 = 0o004;

/// What a run starts from: its job, its top folder, and the gate that this leaves open.
type Start = (Job, Place, Option<Gate>);

/// The source in its canonical form, and its top folder. Any data server may be asked for any file.
async fn check(
    source: &Source,
    scanners: &[impl Scanner],
    accepts_empty: bool,
) -> anyhow::Result<(Source, Scanned)> {
    let (first, others) = scanners.split_first().context("no data server is up")?;
    let (source, top) = check_on(first, source).await?;
    let list = Question::List { path: Bytes::new(), cursor: Cursor::Start };
    let ScanReply::Page(page) = ask(first, &source, list).await? else { bail!(UNEXPECTED) };
    if let Source::Prefix(_) = source
        && page.entries.is_empty()
        && page.skipped.is_empty()
        && page.next.is_none()
        && !accepts_empty
    {
        bail!(
            "no key lies below {}; if that is as it should be, add --accept-empty",
            quoted(source.address())
        );
    }
    let child = |entry: &Scanned| Child { name: entry.name.clone(), is_directory: entry.item.is_directory() };
    let children = page.entries.iter().take(SAMPLE_NAMES).map(child).collect();
    let (lacks, checked) = (&Question::Lacks { path: Bytes::new(), children }, &source);
    let checks = others.iter().map(|other| async move {
        let is_same = check_on(other, checked).await?.0 == *checked
            && matches!(ask(other, checked, lacks.clone()).await?,
                ScanReply::Lacking { is_lacking, .. } if is_lacking.is_empty() || is_lacking.contains(&false));
        let (one, other, source) = (first.name(), other.name(), quoted(checked.address()));
        ensure!(is_same, "{source} is not the same on the data servers {one:?} and {other:?}; is it mounted on both?");
        Ok(())
    });
    try_join_all(checks).await?;
    Ok((source, top))
}

impl Core {
    fn make_folders(&mut self, path: &NamespacePath) -> Result<FileId, FsError> {
        let mut folder = self.tables.inode(ROOT)?;
        for name in path.names() {
            let (tables, root, name) = (&mut self.tables, Caller::default(), Name::new(name.clone())?);
            folder = match tables.look_up(&root, &folder, &name)? {
                Some(entry) => tables.inode(entry.file)?,
                None => {
                    let body = Body::empty_folder(folder.id);
                    namespace::create(tables, &root, folder, &name, body, &Changes::default(), clock::now())?
                        .0
                }
            };
        }
        if folder.is_frozen { Err(FsError::ReadOnly) } else { folder.folder().map(|_| folder.id) }
    }

    /// Waits for another run on the same folder to end.
    pub(super) fn hold_import(&mut self, top: FileId, holder: &Arc<()>) -> Result<(), FsError> {
        self.import.running.retain(|_, other| other.strong_count() > 0);
        if self.import.running.contains_key(&top) {
            return Err(FsError::Wait);
        }
        self.import.running.insert(top, Arc::downgrade(holder));
        Ok(())
    }

    /// Gives the source of an earlier import instead, if that is another one.
    fn begin_job(
        &mut self,
        mut job: Job,
        top: &Scanned,
        report: &mut TransferReport,
    ) -> Result<Result<Start, Source>, FsError> {
        let (inode, ledger) = (self.tables.inode(job.top)?, Ledger(job.top));
        let is_first = ledger.records(&mut self.tables, (job.top, b""), 1)?.is_empty();
        match self.tables.job(job.top)? {
            Some(known) if known.source.address() == job.source.address() => {
                (job.record, job.names) = (known.record, known.names);
            }
            Some(known) if !is_first => return Ok(Err(known.source)),
            _ => {
                self.tables.delete(&ledger.mount_key(job.top));
                self.tables.delete(&ledger.retired_key());
            }
        }
        self.tables.put(&ledger.unfinished_key(), &());
        if !self.tables.has_imports()? {
            self.tables.note_dependents_indexed();
        }
        if let Some(path) = self.tables.path_of(job.top)? {
            self.tables.put(&ledger.path_key(), &Bytes::from(path));
        }
        let mut merge = Merge { core: self, job: &job, restores: false };
        let (mut follows_source, mut is_news) = (true, true);
        job.record = match job.record.clone() {
            Some(record) => {
                let (outcome, record) = merge.update_folder(record, top)?;
                (follows_source, is_news) =
                    (!matches!(outcome, Outcome::Conflict(_)), outcome == Outcome::Updated);
                if let Outcome::Conflict(reason) = outcome {
                    report.note(ProblemKind::Conflict, b"", reason);
                }
                Some(record)
            }
            None if inode.id != ROOT && inode.folder()?.entries == 0 => {
                // What it was given beforehand, such as tags, stays.
                let own = merge.core.xattrs_of(&inode)?;
                let record = merge.take_over_folder(inode, top)?;
                let mut inode = self.tables.inode(job.top)?;
                self.set_xattrs(&mut inode, &own)?;
                Some(record)
            }
            None => {
                let Item { mode, owner, .. } = top.item;
                if (inode.mode, inode.uid, inode.gid) != (mode, owner.uid, owner.gid) {
                    let theirs = format!("the source's are {}:{} and {mode:o}", owner.uid, owner.gid);
                    let reason = format!("it was in use, and keeps its own owner and mode; {theirs}");
                    report.note(ProblemKind::Warning, b"", reason);
                }
                (follows_source, is_news) = (false, false);
                None
            }
        };
        self.tables.put_job(&job);
        let (path, modified) = (Bytes::new(), top.item.modified);
        let place = Place { path, origin: job.top, folder: job.top, is_new: is_first, modified };
        if let Some(warning) = top.warning.as_ref().filter(|_| is_news) {
            report.note(ProblemKind::Warning, b"", warning);
        }
        let gate = if follows_source { None } else { self.open_gate(&place, &top.item)? };
        Ok(Ok((job, place, gate)))
    }
}

impl MetadataServer {
    /// One for each node that serves.
    pub(super) async fn scanners(&self) -> anyhow::Result<Vec<DataServer>> {
        let find = |Core { cluster, now, .. }: &mut Core| {
            let server = |(name, up): (&str, Option<(&Link, _)>)| {
                Some(DataServer { link: up?.0.clone(), name: name.into() })
            };
            let servers: Vec<_> = cluster.members(*now).filter_map(server).collect();
            if servers.is_empty() { Err(FsError::Wait) } else { Ok(servers) }
        };
        self.persist(find).await.0.map_err(|_| anyhow!("no data server is up"))
    }

    pub(super) async fn import(
        &self,
        query: ImportQuery,
        scanners: &[impl Scanner],
        meter: &Meter,
    ) -> anyhow::Result<TransferReport> {
        let named = || quoted(&query.path);
        let path = NamespacePath::parse(&query.path).ok_or(FsError::BadName).with_context(named)?;
        meter.set("checking the source", 0, 0);
        let known =
            |core: &mut Core| core.tables.resolve(path.names())?.map_or(Ok(None), |top| core.tables.job(top));
        let known = self.durably(known).await.with_context(named)?;
        let earlier = known.as_ref().map(|job| &job.source);
        let source = self.transact(|core| core.completed(query.source.clone(), earlier)).0?;
        let (source, found) = check(&source, scanners, query.accepts_empty).await?;
        let ScanReply::Gates(gates) = ask(&scanners[0], &source, Question::Gates).await? else {
            bail!(UNEXPECTED)
        };
        let known = known.filter(|job| job.source.address() == source.address());

        let (top, holder) =
            (self.durably(|core| core.make_folders(&path)).await.with_context(named)?, Arc::new(()));
        meter.set("waiting for another import into this folder", 0, 0);
        self.eventually(|core| core.hold_import(top, &holder)).await?;
        meter.set("forgetting imports that were deleted", 0, 0);
        self.index_dependents().await?;
        self.forget_deleted_imports().await?;
        if let Some(known) =
            known.as_ref().filter(|job| matches!(job.source, Source::Directory(_)) && !query.accepts_empty)
        {
            self.check_still_mounted(known, &scanners[0]).await?;
        }

        let owner = query.owner.or(known.as_ref().map(|job| job.owner)).unwrap_or_default();
        let mode = query.mode.or(known.map(|job| job.mode)).unwrap_or(OBJECT_MODE);
        let (job, mut report) = (
            Job { top, source: source.without_account(), owner, mode, record: None, names: 0 },
            TransferReport::default(),
        );
        if let Some(loss) = &found.warning {
            report.note(ProblemKind::Warning, b"", loss);
        }
        // Release 0.1 has stored its default of 644 as if it had been asked for.
        if matches!(source, Source::Prefix(_)) && query.mode.is_none() && mode & OTHERS_READ != 0 {
            let reason = format!(
                "its objects, new ones too, have the mode {mode:o} of an earlier run, so everyone can read them; \
                --mode 600 makes them private"
            );
            report.note(ProblemKind::Warning, b"", reason);
        }
        let mut top = Scanned { item: job.dressed(found.item), ..found };
        top.warning = self.confine(&mut top.item, &gates).await?;
        let begun = self.durably(|core| core.begin_job(job.clone(), &top, &mut report)).await;
        let (job, place, gate) = begun.with_context(named)?.map_err(|other| {
            anyhow!(
                "{} was imported from {}; import another source into another folder",
                named(),
                quoted(other.address())
            )
        })?;
        let remember = |core: &mut Core| {
            core.remember_account(&source);
            Ok(())
        };
        self.durably(remember).await?;
        let top = job.top;
        let run = Run::new(self, (&scanners[0], source.clone()), job, &query, report, meter).await?;
        let mut report = run.finish(place, gate).await?;
        // Whoever has retired the source counts on not needing it.
        if self.durably(|core| core.tables.is_retired(top)).await?
            && let Some(left) = self.move_in(&source, meter).await?
        {
            for (file, reason) in left.files {
                report.note(ProblemKind::Failed, b"", format!("cannot move in {file}: {reason}"));
            }
        }
        Ok(report)
    }

    /// A run looks for itself too, but by then the top folder would have the attributes of a bare mount point.
    async fn check_still_mounted(&self, job: &Job, scanner: &impl Scanner) -> anyhow::Result<()> {
        let list = Question::List { path: Bytes::new(), cursor: Cursor::Start };
        let ScanReply::Page(page) = ask(scanner, &job.source, list).await? else { bail!(UNEXPECTED) };
        let doubt = |core: &mut Core| match Ledger(job.top).records(&mut core.tables, (job.top, b""), 1)?[..]
        {
            [] => Ok(None),
            _ => core.doubt_mount(job, (job.top, &page)),
        };
        match self.durably(doubt).await? {
            Some(reason) => {
                bail!("nothing was changed, because of {}: {reason}", quoted(job.source.address()))
            }
            None => Ok(()),
        }
    }

    async fn forget_deleted_imports(&self) -> Result<(), FsError> {
        for job in self.durably(|core| core.tables.jobs()).await? {
            let is_in_use = |core: &mut Core| {
                Ok::<_, FsError>(
                    core.surviving(job.top)?.is_some() || core.tables.source_usage(&job.source)?.is_some(),
                )
            };
            if self.transact(is_in_use).0? {
                continue;
            }
            let prefix = Ledger(job.top).key();
            let mut next = Some(prefix.clone());
            while let Some(from) = next {
                next = self.in_turn(|core| core.tables.delete_page(&prefix, &from, ROWS_PER_TURN)).await?;
            }
        }
        Ok(())
    }
}
