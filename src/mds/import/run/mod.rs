//! One pass over a source.
//!
//! Several folders are listed at a time, depth first, so memory grows with the depth of the tree alone. Each name is
//! a unit of the store together with its record, and many share a commit. So a run that is cut short leaves nothing
//! half done, and the next finds what it has done unchanged, which costs no write.

pub mod scanner;
mod vanished;

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use fanfs_control::Source;
use fanfs_control::import::{
    Cursor, Gate, ImportQuery, Item, MountIdentity, ProblemKind, Question, Scan, ScanReply, Scanned, Skipped,
    SourcePage, TransferReport, below,
};
use fanfs_store::Sequence;
use fanfs_xdr::List;
use futures_util::StreamExt;
use futures_util::future::{OptionFuture, join};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::scanner::{Scanner, UNEXPECTED, check_on};
use super::ledger::{Job, Ledger};
use super::merge::{Merge, Outcome, Place, Restamping};
use super::mounts::{ACCEPT_EMPTY, Mounts, NO_MOUNT_POINT};
use crate::MetadataServer;
use crate::core::Core;
use crate::error::{FsError, quoted};
use crate::tasks::Meter;

const FOLDERS_AT_A_TIME: usize = 16;
/// Holds the core for a millisecond or two.
const NAMES_PER_TURN: u64 = 64;
/// A file counts as one more name for each of these in its size, since it has as many segments.
const BYTES_PER_NAME: u64 = 256 << 20;
/// How far a run may be ahead of the store's commits.
const UNCOMMITTED_TURNS_MAX: usize = 32;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// Linux's `PATH_MAX`, less the NUL: a data server opens a file by its path below the source.
const PATH_BYTES_MAX: usize = 4095;

/// The folders in which NetApp's, Dell's and ZFS's servers show their snapshots, each a whole copy of the tree.
const SNAPSHOT_FOLDERS: [&[u8]; 2] = [b".snapshot", b".zfs"];
/// A run reads a byte of this many objects, to name those that are refused. A listing takes a request for 1,000.
const PROBES_MAX: usize = 2000;

const IS_SNAPSHOTS: &str = "it is left out, as it holds the NAS's snapshots; --with-snapshots imports it";
const IS_UNMOUNTED: &str = "it is on another file system than before; is it still mounted?";
const IS_UNEXPLAINED: &str = "its ctime has changed for no reason that shows, so snapshots, clones and edited files \
    cannot read it. If its bytes are the same, add --trust-mtime";

/// The rest of one folder.
struct Visit {
    place: Place,
    /// The gate of the source's folder, if the one here does not keep it, so that each entry has to.
    gate: Option<Gate>,
    cursor: Cursor,
    /// What the source's folder was on at its last page.
    device: Option<u64>,
    /// How many of its names so far have a record.
    recorded: u64,
    pages: u64,
    /// The cursor after the last page whose number was a power of two.
    landmark: Cursor,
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
            landmark: Cursor::Start,
        }
    }

    /// False once the listing has come back to where it has been, as it does on a server that ignores cookies.
    fn advance(&mut self, cursor: &Cursor) -> bool {
        let is_new = *cursor != self.landmark;
        (self.cursor, self.pages) = (cursor.clone(), self.pages + 1);
        if self.pages.is_power_of_two() {
            self.landmark = cursor.clone();
        }
        is_new
    }
}

pub struct Run<'a, S> {
    server: &'a MetadataServer,
    scanner: &'a S,
    /// The job's source, with its account.
    source: Source,
    job: Job,
    query: &'a ImportQuery,
    /// As earlier runs have found them, unless the admin accepts that they are gone.
    mounts: Mounts,
    restamping: Restamping,
    report: Mutex<TransferReport>,
    meter: &'a Meter,
    probes_left: Mutex<usize>,
    /// Held for a turn at the core. It has the commits of the last turns.
    turns: tokio::sync::Mutex<VecDeque<Sequence>>,
}

impl<'a, S: Scanner> Run<'a, S> {
    pub async fn new(
        server: &'a MetadataServer,
        (scanner, source): (&'a S, Source),
        job: Job,
        query: &'a ImportQuery,
        report: TransferReport,
        meter: &'a Meter,
    ) -> Result<Self, FsError> {
        let look =
            |core: &mut Core| Ok((core.tables.mounts(job.top)?, core.tables.source_usage(&job.source)?));
        let (mounts, usage) = server.durably(look).await?;
        let restamping = match usage {
            None => Restamping::Needless,
            Some(_) if query.trusts_mtime => Restamping::Always,
            Some(_) => Restamping::IfExplained,
        };
        let mounts = if query.accepts_empty { Mounts::default() } else { mounts };
        let (report, probes_left, turns) = (Mutex::new(report), Mutex::new(PROBES_MAX), Default::default());
        Ok(Self {
            server,
            scanner,
            source,
            job,
            query,
            mounts,
            restamping,
            report,
            meter,
            probes_left,
            turns,
        })
    }

    pub async fn finish(self, top: Place, gate: Option<Gate>) -> anyhow::Result<TransferReport> {
        let (began, is_first) = (Instant::now(), top.is_new);
        self.walk(Visit::of(top, gate)).await?;
        let (mut report, job) = (self.report.into_inner(), self.job);
        // Commits are in order, so this one is behind all the others.
        let job = Job { names: report.done(), ..job };
        self.server
            .durably(|core| {
                core.tables.put_job(&job);
                if report.failed == 0 {
                    core.tables.delete(&Ledger(job.top).unfinished_key());
                }
                Ok(())
            })
            .await?;
        if is_first && report.done() == 0 {
            report.note(ProblemKind::Warning, b"", "the source is empty; is it mounted?");
        }
        report.seconds = began.elapsed().as_secs_f64();
        Ok(report)
    }

    async fn walk(&self, top: Visit) -> anyhow::Result<()> {
        let (mut ahead, mut running) = (vec![top], FuturesUnordered::new());
        loop {
            while running.len() < FOLDERS_AT_A_TIME
                && let Some(visit) = ahead.pop()
            {
                running.push(self.visit(visit));
            }
            let Some(more) = running.next().await else { return Ok(()) };
            ahead.extend(more?);
        }
    }

    /// Runs `body` until it need not wait, and lets the server's other work run after each try.
    async fn turn<T>(&self, mut body: impl FnMut(&mut Merge) -> Result<T, FsError>) -> anyhow::Result<T> {
        loop {
            let mut turns = self.turns.lock().await;
            let (job, restores) = (&self.job, self.query.restores);
            let (outcome, sequence) = self.server.transact(|core| body(&mut Merge { core, job, restores }));
            turns.push_back(sequence);
            if turns.len() > UNCOMMITTED_TURNS_MAX
                && let Some(oldest) = turns.pop_front()
            {
                self.server.commits.durable(oldest).await;
            }
            self.show_progress();
            tokio::task::yield_now().await;
            drop(turns);
            match outcome {
                Err(FsError::Wait) => sleep(RETRY_INTERVAL).await,
                outcome => return outcome.context("cannot go on with the import"),
            }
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

    /// `None` if that folder cannot be read, which has been reported.
    async fn ask(&self, path: &Bytes, question: Question) -> anyhow::Result<Option<ScanReply>> {
        match self.scanner.scan(Scan { source: self.source.clone(), question }).await? {
            ScanReply::Failed { reason } => {
                // If the whole source has gone or hangs, there is no use in trying every other folder.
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

    /// Goes on until a page has folders in it, and gives what is left to do, the most urgent last.
    async fn visit(&self, mut visit: Visit) -> anyhow::Result<Vec<Visit>> {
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
            let has_folders = page.entries.iter().any(|entry| entry.item.is_directory());
            if page.next.as_ref().is_some_and(|cursor| !visit.advance(cursor)) {
                self.fail(&path, "the source lists it in circles, so some of its names may be missing");
                break;
            }
            let next = page.next.take_if(|_| !has_folders);
            let next = OptionFuture::from(next.map(|cursor| self.list(path.clone(), cursor)));
            let (next, inner) = join(next, self.merge_page(&mut visit, page.entries.0)).await;
            let inner = inner?.into_iter();
            listed = match (next, page.next) {
                (Some(next), _) => next?,
                (None, Some(_)) => return Ok([visit].into_iter().chain(inner).collect()),
                (None, None) => return self.find_vanished(&visit).await.map(|()| inner.collect()),
            };
        }
        Ok(Vec::new())
    }

    /// Why the page may show the bare mount point of a NAS, whose files would all seem to be gone.
    async fn doubt(&self, visit: &Visit, page: &SourcePage) -> anyhow::Result<Option<String>> {
        let (MountIdentity { device, is_mount_point, .. }, place) = (page.mount_identity, &visit.place);
        if visit.cursor != Cursor::Start {
            return Ok((visit.device != Some(device)).then(|| IS_UNMOUNTED.into()));
        } else if place.is_new && !is_mount_point && !place.path.is_empty() {
            return Ok(None);
        }
        self.turn(|Merge { core, job, .. }| {
            if !self.query.accepts_empty
                && !place.is_new
                && let Some(reason) = core.doubt_mount(job, (place.origin, page))?
            {
                return Ok(Some(reason));
            }
            core.note_footing(job, place, page.mount_identity).map(|()| None)
        })
        .await
    }

    /// Leaves out the folders that are mount points no more. They must not get the attributes of the bare ones.
    async fn without_unmounted(&self, place: &Place, entries: Vec<Scanned>) -> anyhow::Result<Vec<Scanned>> {
        let mut mounted = Vec::with_capacity(entries.len());
        for entry in entries {
            if entry.item.is_directory()
                && let path = below(&place.path, &entry.name)
                && self.mounts.is_point(&path)
            {
                match self
                    .ask(&path, Question::Lacks { path: path.clone(), children: List::default() })
                    .await?
                {
                    Some(ScanReply::Lacking { mount_identity, .. }) if mount_identity.is_mount_point => {}
                    Some(_) => {
                        self.fail(&path, format!("{NO_MOUNT_POINT}; {ACCEPT_EMPTY}"));
                        continue;
                    }
                    None => continue,
                }
            }
            mounted.push(entry);
        }
        Ok(mounted)
    }

    fn merge_name(
        &self,
        merge: &mut Merge,
        place: &Place,
        scanned: &Scanned,
    ) -> Result<(Outcome, Option<Place>), FsError> {
        let has_left_any = merge.restamp(place, scanned, self.restamping)?;
        let merged = merge.entry(place, scanned)?;
        if has_left_any {
            self.warn(&below(&place.path, &scanned.name), IS_UNEXPLAINED);
        }
        Ok(merged)
    }

    fn leave_out_snapshots(&self, path: &[u8], page: &mut SourcePage) {
        if self.query.takes_snapshots || !matches!(self.job.source, Source::Directory(_)) {
            return;
        }
        let is_shelf = |name: &Bytes| SNAPSHOT_FOLDERS.contains(&&name[..]);
        let listed = page.entries.0.extract_if(.., |it| it.item.is_directory() && is_shelf(&it.name));
        let unreadable = page.skipped.0.extract_if(.., |it| is_shelf(&it.name));
        for name in listed.map(|it| it.name).chain(unreadable.map(|it| it.name)) {
            self.warn(&below(path, &name), IS_SNAPSHOTS);
        }
    }

    /// Names the objects that their bucket lists, but does not give out.
    async fn probe(&self, path: &Bytes, entries: &[Scanned]) -> anyhow::Result<()> {
        let Source::Prefix(_) = self.job.source else { return Ok(()) };
        let names = {
            let mut left = self.probes_left.lock();
            let unknown = entries.iter().filter(|it| it.item.size() > 0 && it.warning.is_none());
            let names = Vec::from_iter(unknown.map(|it| it.name.clone()).take(*left));
            *left -= names.len();
            List(names)
        };
        if !names.is_empty()
            && let Some(ScanReply::Refused(refused)) =
                self.ask(path, Question::Probe { path: path.clone(), names }).await?
        {
            for Skipped { name, reason } in refused.iter() {
                self.warn(&below(path, name), format!("{reason}; until that changes, reading it fails"));
            }
        }
        Ok(())
    }

    /// Gives the folders among them.
    async fn merge_page(&self, visit: &mut Visit, listed: Vec<Scanned>) -> anyhow::Result<Vec<Visit>> {
        self.probe(&visit.place.path, &listed).await?;
        let mut entries = Vec::with_capacity(listed.len());
        for entry in self.without_unmounted(&visit.place, listed).await? {
            let mut item = self.job.dressed(entry.item);
            let confined = self.server.confine(&mut item, visit.gate.as_slice()).await?;
            for warning in entry.warning.iter().chain(&confined) {
                self.warn(&below(&visit.place.path, &entry.name), warning);
            }
            entries.push(Scanned { item, ..entry });
        }
        let (mut left, mut inner, mut has_made_way) = (&entries[..], Vec::new(), false);
        while !left.is_empty() {
            let displaced = self.turn(|merge| {
                let mut work = 0;
                while let [scanned, rest @ ..] = left
                    && work < NAMES_PER_TURN
                {
                    let merged = match visit.place.path.len() + 1 + scanned.name.len() {
                        ..=PATH_BYTES_MAX => self.merge_name(merge, &visit.place, scanned),
                        _ => Err(FsError::NameTooLong),
                    };
                    match self.settle(merge, (&visit.place, &scanned.name), merged)? {
                        Some((Outcome::Displaces(record), _)) if !has_made_way => return Ok(Some(record)),
                        Some((outcome, place)) => {
                            visit.recorded += u64::from(matches!(
                                outcome,
                                Outcome::Added | Outcome::Updated | Outcome::Unchanged
                            ));
                            if let Some(place) = place {
                                let gate = match outcome {
                                    Outcome::Conflict(_) => merge.core.open_gate(&place, &scanned.item)?,
                                    _ => None,
                                };
                                inner.push(Visit::of(place, gate));
                            }
                            self.count(outcome, (&visit.place, &scanned.name), Some(&scanned.item));
                        }
                        None => {}
                    }
                    (left, has_made_way) = (rest, false);
                    work += 1 + scanned.item.size() / BYTES_PER_NAME;
                }
                Ok(None)
            });
            if let Some(record) = displaced.await? {
                self.remove_lacking(visit, vec![record]).await?;
                has_made_way = true;
            }
        }
        Ok(inner)
    }

    /// Keeps or undoes the work on one name. Only what concerns all names is an error.
    fn settle<T>(
        &self,
        merge: &mut Merge,
        (place, name): (&Place, &[u8]),
        outcome: Result<T, FsError>,
    ) -> Result<Option<T>, FsError> {
        match outcome {
            Ok(outcome) => {
                merge.core.tables.keep();
                Ok(Some(outcome))
            }
            Err(error @ (FsError::Wait | FsError::Io | FsError::NoSpace)) => Err(error),
            Err(error) => {
                merge.core.tables.undo();
                self.fail(&below(&place.path, name), error);
                Ok(None)
            }
        }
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
                report.note(ProblemKind::Failed, &path(), "a file and a folder cannot both have this name");
            }
        }
    }
}
