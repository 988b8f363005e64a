//! One pass over a source.
//!
//! Several directories are listed at a time, depth first, so memory grows with the depth of the tree alone. A name is
//! committed together with its record. So a run that is interrupted leaves nothing half done, and the next finds what
//! it has done unchanged, which costs no write.

mod batch;
mod page;
mod vanished;

use std::collections::VecDeque;

use anyhow::{Context, bail};
use bytes::Bytes;
use fanfs_control::import::{
    Cursor, Gate, ImportQuery, Item, MountIdentity, ProblemKind, Question, Scan, ScanReply, SourcePage,
    TransferReport, below,
};
use fanfs_control::{Meter, Source};
use fanfs_store::Sequence;
use futures_util::StreamExt;
use futures_util::future::{OptionFuture, join};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::batch::CANNOT_GO_ON;
use super::Imports;
use super::merge::{Merge, Outcome, Place, Restamping, Subdirectory};
use super::mounts::{doubt_mount, note_mount};
use super::scanner::{Scanner, UNEXPECTED, check_on};
use crate::error::{FsError, quoted};
use crate::jobs::mover::{Mounts, mounts};
use crate::objects::source_usage;
use crate::schema::{IMPORTS, ImportJob, Ledger};

const DIRECTORIES_AT_A_TIME: usize = 16;

/// A run reads a byte of this many objects, to name those that are refused. A listing takes a request for 1,000.
const PROBES_MAX: usize = 2000;

const IS_UNMOUNTED: &str = "it is on another file system than before; is it still mounted?";

/// The rest of one directory.
struct Visit {
    place: Place,
    /// The gate of the source's directory, if the one here does not keep it, so that each entry has to.
    gate: Option<Gate>,
    cursor: Cursor,
    /// What the source's directory was on at its last page.
    device: Option<u64>,
    /// How many of its names so far have a record.
    recorded: u64,
    pages: u64,
    /// The cursor after the last page whose number was a power of two.
    junction: Cursor,
}

impl Visit {
    fn of(place: Place, gate: Option<Gate>) -> Self {
        Self {
            place,
            gate,
            cursor: Cursor::Start,
            device: None,
            recorded: 0,
            pages: 0,
            junction: Cursor::Start,
        }
    }

    /// Moves on to `cursor`, and says whether that is new. A server that ignores cookies lists in circles.
    fn advance(&mut self, cursor: &Cursor) -> bool {
        let is_new = *cursor != self.junction;
        self.cursor = cursor.clone();
        self.pages += 1;
        if self.pages.is_power_of_two() {
            self.junction = cursor.clone();
        }
        is_new
    }
}

/// What a walk has yet to list.
enum Ahead {
    Rest(Box<Visit>),
    /// A directory has no path of its own until it is visited, since a whole page of them waits on each level.
    Subdirectory {
        parent_path: Bytes,
        subdirectory: Subdirectory,
    },
}

impl Ahead {
    fn into_visit(self) -> Option<Visit> {
        match self {
            Self::Rest(visit) => Some(*visit),
            Self::Subdirectory { parent_path, subdirectory: Subdirectory { record, is_new, gate } } => {
                Place::of(&record, &parent_path, is_new).map(|place| Visit::of(place, gate))
            }
        }
    }
}

pub struct Run<'a, S> {
    imports: &'a Imports,
    scanner: &'a S,
    /// The job's source, with its account.
    source: Source,
    job: ImportJob,
    query: &'a ImportQuery,
    /// The mounts that earlier runs have found, unless the admin accepts that they are gone.
    mounts: Mounts,
    restamping: Restamping,
    report: Mutex<TransferReport>,
    meter: &'a Meter,
    probes_left: Mutex<usize>,
    /// The commits of the last transactions. Whoever holds this lets the server's other work run.
    recent_commits: tokio::sync::Mutex<VecDeque<Sequence>>,
}

impl<'a, S: Scanner> Run<'a, S> {
    pub async fn new(
        imports: &'a Imports,
        (scanner, source): (&'a S, Source),
        job: ImportJob,
        query: &'a ImportQuery,
        report: TransferReport,
        meter: &'a Meter,
    ) -> Result<Self, FsError> {
        let look = imports.fs.commit(|tx| Ok((mounts(tx, job.top)?, source_usage(tx, &job.source)?)));
        let (mounts, usage) = look.await?;
        let restamping = match usage {
            None => Restamping::Needless,
            Some(_) if query.trusts_mtime => Restamping::Always,
            Some(_) => Restamping::IfExplained,
        };
        Ok(Self {
            imports,
            scanner,
            source,
            job,
            query,
            mounts: if query.accepts_empty { Mounts::default() } else { mounts },
            restamping,
            report: Mutex::new(report),
            meter,
            probes_left: Mutex::new(PROBES_MAX),
            recent_commits: Default::default(),
        })
    }

    pub async fn finish(self, top: Place, gate: Option<Gate>) -> anyhow::Result<TransferReport> {
        let (began, is_first) = (Instant::now(), top.is_new);
        self.walk(Visit::of(top, gate)).await?;
        let mut report = self.report.into_inner();
        let job = ImportJob { names: report.done(), ..self.job };
        // Commits are in order, so this one is behind all the others.
        let note_end = self.imports.fs.commit(|tx| {
            tx.put(&IMPORTS.at(job.top), &job);
            if report.failed == 0 {
                tx.delete(&Ledger(job.top).unfinished());
            }
            Ok(())
        });
        note_end.await?;
        if is_first && report.done() == 0 {
            report.note(ProblemKind::Warning, b"", "the source is empty; is it mounted?");
        }
        report.seconds = began.elapsed().as_secs_f64();
        Ok(report)
    }

    /// Visits the tree below `top`. All visits run on one task, so no two of their transactions' bodies overlap.
    async fn walk(&self, top: Visit) -> anyhow::Result<()> {
        let (mut ahead, mut running) = (vec![Ahead::Rest(top.into())], FuturesUnordered::new());
        loop {
            while running.len() < DIRECTORIES_AT_A_TIME
                && let Some(next) = ahead.pop()
            {
                running.extend(next.into_visit().map(|visit| self.visit(visit)));
            }
            let Some(more) = running.next().await else { return Ok(()) };
            ahead.extend(more?);
        }
    }

    fn show_progress(&self) {
        let done = self.report.lock().done();
        let total = if self.job.names >= done { self.job.names } else { 0 };
        self.meter.set(&format!("importing, {done} names so far"), done, total);
    }

    fn fail(&self, path: &[u8], reason: impl ToString) {
        self.report.lock().note(ProblemKind::Failed, path, reason);
    }

    fn warn(&self, path: &[u8], reason: impl ToString) {
        self.report.lock().note(ProblemKind::Warning, path, reason);
    }

    /// Gives `None` if that directory cannot be read, which has been reported.
    async fn ask(&self, path: &Bytes, question: Question) -> anyhow::Result<Option<ScanReply>> {
        match self.scanner.scan(Scan { source: self.source.clone(), question }).await? {
            ScanReply::Failed { reason } => {
                // If the whole source has gone or hangs, there is no use in trying every other directory.
                check_on(self.scanner, &self.source).await?;
                self.fail(path, format!("cannot list it: {reason}"));
                Ok(None)
            }
            reply => Ok(Some(reply)),
        }
    }

    async fn list(&self, path: Bytes, cursor: Cursor) -> anyhow::Result<Option<SourcePage>> {
        match self.ask(&path, Question::List { path: path.clone(), cursor }).await? {
            Some(ScanReply::Page(page)) => Ok(Some(page)),
            Some(_) => bail!(UNEXPECTED),
            None => Ok(None),
        }
    }

    /// Goes on until a page has directories in it, and gives what is left to do, the most urgent last.
    async fn visit(&self, mut visit: Visit) -> anyhow::Result<Vec<Ahead>> {
        let path = visit.place.path.clone();
        let mut listed = self.list(path.clone(), visit.cursor.clone()).await?;
        while let Some(mut page) = listed {
            if let Some(reason) = self.doubt(&visit, &page).await? {
                if path.is_empty() {
                    bail!(
                        "nothing more was changed, because of {}: {reason}",
                        quoted(self.job.source.address())
                    );
                }
                self.fail(&path, reason);
                break;
            }
            self.leave_out_snapshots(&path, &mut page);
            for skipped in page.skipped.iter() {
                self.fail(&below(&path, &skipped.name), &skipped.reason);
            }
            visit.device = Some(page.mount_identity.device);
            let has_directories = page.entries.iter().any(|entry| entry.item.is_directory());
            if page.next.as_ref().is_some_and(|cursor| !visit.advance(cursor)) {
                self.fail(&path, "the source lists it in circles, so some of its names may be missing");
                break;
            }
            let next = page.next.take_if(|_| !has_directories);
            let next = OptionFuture::from(next.map(|cursor| self.list(path.clone(), cursor)));
            let (next, inner) = join(next, self.merge_page(&mut visit, page.entries.0)).await;
            let inner = inner?.into_iter();
            listed = match (next, page.next) {
                (Some(next), _) => next?,
                (None, Some(_)) => return Ok([Ahead::Rest(visit.into())].into_iter().chain(inner).collect()),
                (None, None) => return self.find_vanished(&visit).await.map(|()| inner.collect()),
            };
        }
        Ok(Vec::new())
    }

    /// Says why the page may show the bare mount point of a NAS, whose files would all seem to be gone.
    async fn doubt(&self, visit: &Visit, page: &SourcePage) -> anyhow::Result<Option<String>> {
        let (MountIdentity { device, is_mount_point, .. }, place) = (page.mount_identity, &visit.place);
        if visit.cursor != Cursor::Start {
            return Ok((visit.device != Some(device)).then(|| IS_UNMOUNTED.into()));
        } else if place.is_new && !is_mount_point && !place.path.is_empty() {
            return Ok(None);
        }
        let compare = self.transact(|Merge { tx, job, .. }| {
            if !self.query.accepts_empty
                && !place.is_new
                && let Some(reason) = doubt_mount(tx, job.top, place.origin, page)?
            {
                return Ok(Some(reason));
            }
            note_mount(tx, job, place, page.mount_identity).map(|()| None)
        });
        compare.await.context(CANNOT_GO_ON)
    }

    fn count(&self, outcome: Outcome, (place, name): (&Place, &[u8]), item: Option<&Item>) {
        let (report, path) = (&mut *self.report.lock(), || below(&place.path, name));
        if let (Outcome::Added | Outcome::Updated, Some(item)) = (&outcome, item) {
            report.bytes = report.bytes.saturating_add(item.size());
        }
        match outcome {
            Outcome::Added => report.added += 1,
            Outcome::Updated => report.updated += 1,
            Outcome::Unchanged => report.unchanged += 1,
            Outcome::Removed => report.removed += 1,
            Outcome::Nothing => {}
            Outcome::Conflict(reason) => report.note(ProblemKind::Conflict, &path(), reason),
            Outcome::Kept(reason) => report.note(ProblemKind::Kept, &path(), reason),
            Outcome::Displaces(_) => {
                report.note(
                    ProblemKind::Failed,
                    &path(),
                    "a file and a directory cannot both have this name",
                );
            }
        }
    }
}
