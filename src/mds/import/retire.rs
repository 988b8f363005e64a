//! `source retire`: moving in all that still depends on a source, wherever it is by now.
//!
//! Each object that no rule gives a tier is given the default one, and the mover does the rest, also if the command
//! goes away. An object forgets its source once it has its copies, so no later rule can send it back there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use fanfs_control::reports::TaskReport;
use fanfs_control::{Location, Source};
use fanfs_layout::{Destination, FileId, NamespacePath, ObjectId, Tier};
use futures_util::future::join_all;
use indicatif::HumanBytes;
use tokio::time::{Instant, sleep};

use super::ledger::Ledger;
use super::mounts::is_within;
use super::quoted;
use super::sources::Import;
use crate::MetadataServer;
use crate::cluster::Duty;
use crate::core::Core;
use crate::data::{Dependent, Object};
use crate::error::FsError;
use crate::mover::{OBJECTS_PER_TURN, Rank};
use crate::tasks::Meter;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// While the mover works, looking at each object takes at most one part in this many of the time.
const REST_PER_WORK: u32 = 10;
/// What is left may be blocked for this long, which outlasts a node's restart.
const OBSTACLE_PATIENCE: Duration = Duration::from_secs(20);
/// The mover may copy nothing for this long, although nothing is known to block it.
const STALL_PATIENCE: Duration = Duration::from_mins(5);
const FILES_NAMED_MAX: usize = 50;

const IS_LOST: &str = "it is missing or has changed there. Import again, put it back, or delete the files and \
    snapshots that hold it";
const IS_STALLED: &str = "the mover does not get to it; see `fanfs status`";

/// What one look at all of a source's dependents has found.
#[derive(Default)]
pub struct Remainder {
    objects: u64,
    bytes: u64,
    blocked: u64,
    lost: u64,
    /// The first files, by their place in the source, each with what keeps it there.
    pub files: BTreeMap<String, String>,
}

impl Core {
    /// Sets the object's move going, unless it lies outside the source at `address`.
    fn urge_in(&mut self, mut object: Object, address: &[u8], left: &mut Remainder) -> Result<(), FsError> {
        let Some(original) = object.original().cloned() else { return Ok(()) };
        let top = original.source.address();
        if !is_within(&[top.strip_suffix(b"/").unwrap_or(top), &original.path].join(&b'/'), address) {
            return Ok(());
        }
        if object.wanted.destination == Destination::Unset {
            object.wanted.destination = Destination::Drives(Tier::default());
            self.put_object(&mut object)?;
            self.tables.keep();
            self.mover.wake();
        }
        let is_lost = object.rank == Some(Rank::Lost);
        let obstacle = if is_lost { Some(IS_LOST.to_owned()) } else { self.placing_obstacle(&object) };
        (left.objects, left.bytes) = (left.objects + 1, left.bytes + object.length);
        (left.blocked, left.lost) =
            (left.blocked + u64::from(obstacle.is_some()), left.lost + u64::from(is_lost));
        if left.files.len() < FILES_NAMED_MAX {
            let here = self.tables.path_of(object.home.file)?;
            let here = here.map(|path| format!(" (here {})", quoted(&path))).unwrap_or_default();
            let name = format!("{:?}{here}", Location::Imported(original).to_string());
            left.files.entry(name).or_insert(obstacle.unwrap_or(IS_STALLED.to_owned()));
        }
        Ok(())
    }

    fn dependent_objects(&mut self, page: &[Dependent]) -> Result<Vec<Object>, FsError> {
        page.iter().filter_map(|dependent| self.tables.object(dependent.object).transpose()).collect()
    }

    /// The sources that have files within `address`: itself, those below it and those around it. Also their bytes.
    fn sources_touching(&mut self, address: &[u8]) -> Result<(Vec<Source>, u64), FsError> {
        let mut usages = self.tables.source_usages()?;
        usages
            .retain(|it| is_within(it.source.address(), address) || is_within(address, it.source.address()));
        let bytes = usages.iter().map(|usage| usage.bytes).sum();
        Ok((usages.into_iter().map(|usage| usage.source).collect(), bytes))
    }

    /// Whether the source may have names that are not here.
    fn is_unfinished(&mut self, top: FileId) -> Result<bool, FsError> {
        let (ledger, Some(job)) = (Ledger(top), self.tables.job(top)?) else { return Ok(false) };
        // Release 0.1 kept no mark, but counted the names only at the end of a run.
        let was_cut_short = job.names == 0 && !ledger.records(&mut self.tables, (top, b""), 1)?.is_empty();
        let is_marked = self.tables.get::<()>(&ledger.unfinished_key())?.is_some();
        Ok(self.surviving(top)?.is_some() && (is_marked || was_cut_short))
    }

    fn note_retired(&mut self, source: &Source) -> Result<(), FsError> {
        for job in self.tables.jobs()? {
            if is_within(job.source.address(), source.address()) && self.surviving(job.top)?.is_some() {
                self.tables.put(&Ledger(job.top).retired_key(), &());
            }
        }
        Ok(())
    }
}

impl MetadataServer {
    /// With `rechecks`, what is taken for lost is looked for once more.
    async fn urge_all_in(&self, address: &[u8], rechecks: bool) -> Result<Remainder, FsError> {
        let mut left = Remainder::default();
        for source in self.durably(|core| core.sources_touching(address)).await?.0 {
            let mut last = None;
            while let page = self.in_turn(|core| core.tables.dependents(&source, last)).await?
                && !page.is_empty()
            {
                if rechecks {
                    let objects = self.transact(|core| core.dependent_objects(&page)).0?;
                    let lost = objects.iter().filter(|object| object.sound_site().is_none());
                    join_all(lost.map(|object| self.check_remote(object))).await;
                }
                let urge = |core: &mut Core| {
                    let objects = core.dependent_objects(&page)?;
                    objects.into_iter().try_for_each(|object| core.urge_in(object, address, &mut left))
                };
                self.in_turn(urge).await?;
                last = page.last().copied();
            }
        }
        Ok(left)
    }

    /// Returns once nothing depends on the source, or gives what cannot be moved in.
    pub(super) async fn move_in(&self, source: &Source, meter: &Meter) -> Result<Option<Remainder>, FsError> {
        let address = source.address();
        let bytes_left = || self.transact(|core| core.sources_touching(address)).0.map(|(_, bytes)| bytes);
        let (total, activity) = (bytes_left()?, format!("moving in from {}", quoted(source.address())));
        meter.set(&activity, 0, total);
        let (mut least, mut moved, mut is_first) = (u64::MAX, 0, true);
        let (mut unblocked_at, mut moved_at) = (Instant::now(), Instant::now());
        loop {
            let began = Instant::now();
            let left = self.urge_all_in(address, std::mem::take(&mut is_first)).await?;
            if left.objects == 0 {
                return Ok(None);
            }
            if left.objects < least || left.blocked < left.objects {
                unblocked_at = Instant::now();
            }
            if left.objects < least || self.metrics.moved_bytes.get() > moved {
                moved_at = Instant::now();
            }
            (least, moved) = (least.min(left.objects), self.metrics.moved_bytes.get());
            if left.lost == left.objects
                || unblocked_at.elapsed() > OBSTACLE_PATIENCE
                || moved_at.elapsed() > STALL_PATIENCE
            {
                return Ok(Some(left));
            }
            let next_look = Instant::now() + (began.elapsed() * REST_PER_WORK).max(POLL_INTERVAL);
            while let bytes @ 1.. = bytes_left()?
                && Instant::now() < next_look
            {
                meter.set(&activity, total.saturating_sub(bytes), total);
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Names a drive that is away with the only copies of some data. What has been moved in no longer says where it
    /// came from, so the source may be all that is left of it.
    async fn absent_holder(&self) -> Result<Option<String>, FsError> {
        let living = self.living_drives().await?;
        let drives = self.lock().cluster.drives_with(|duty| duty != Duty::Removed);
        for drive in drives.into_iter().filter(|drive| !living.contains(drive)) {
            let mut after = Some(ObjectId::default());
            while let Some(last) = after {
                let held;
                (held, after) =
                    self.in_turn(|core| core.tables.holdings(drive, last, OBJECTS_PER_TURN)).await?;
                let is_out_of_reach = |it: &Object| {
                    let holders = it.drives_where(|replica| replica.has_acknowledged_bytes());
                    it.is_sealed()
                        && !it.is_undrained
                        && it.sound_site().is_none()
                        && !holders.iter().any(|it| living.contains(it))
                };
                if held.iter().any(is_out_of_reach) {
                    return Ok(Some(self.lock().cluster.describe(drive)));
                }
            }
        }
        Ok(None)
    }

    /// The imports into `path`, or else those from it.
    async fn imports_named(&self, path: &[u8]) -> anyhow::Result<Vec<Import>> {
        let parsed = NamespacePath::parse(path);
        let is_into = |import: &Import| {
            parsed.is_some() && import.path.as_deref().and_then(NamespacePath::parse) == parsed
        };
        let is_from =
            |it: &Import| is_within(it.source.address(), path) && is_within(path, it.source.address());
        let imports = self.durably(|core| core.tables.imports()).await?;
        let (into, mut others): (Vec<_>, Vec<_>) = imports.into_iter().partition(is_into);
        others.retain(is_from);
        let named = if into.is_empty() { others } else { into };
        ensure!(!named.is_empty(), "nothing was imported into {}; see `fanfs source list`", quoted(path));
        Ok(named)
    }

    pub(crate) async fn retire(
        &self,
        path: &[u8],
        accepts_incomplete: bool,
        meter: &Meter,
    ) -> anyhow::Result<TaskReport> {
        meter.set("finding what depends on the source", 0, 0);
        self.index_dependents().await?;
        let mut report = TaskReport { succeeded: true, findings: Vec::new() };
        for Import { source, .. } in self.imports_named(path).await? {
            let (name, holder) = (quoted(source.address()), Arc::new(()));
            let jobs = self.durably(|core| core.tables.jobs()).await?;
            for job in jobs.iter().filter(|job| is_within(job.source.address(), source.address())) {
                meter.set("waiting for an import from this source", 0, 0);
                self.eventually(|core| core.hold_import(job.top, &holder)).await?;
                ensure!(
                    accepts_incomplete || !self.durably(|core| core.is_unfinished(job.top)).await?,
                    "the last import of {} was cut short or had failures, so files may be only there. Run it again, \
                     or do without them with --accept-incomplete",
                    quoted(job.source.address())
                );
            }
            let Some(Remainder { objects, bytes, files, .. }) = self.move_in(&source, meter).await? else {
                self.durably(|core| core.note_retired(&source)).await?;
                let absent = self.absent_holder().await?;
                report.succeeded &= absent.is_none();
                report.findings.push(match absent {
                    None => format!("Nothing depends on {name} any more. It can go."),
                    Some(drive) => format!("All of {name} has been moved in, but keep it: {drive} is away with the only copy of some data."),
                });
                continue;
            };
            report.succeeded = false;
            report.findings.push(format!(
                "{name} is still needed for {} in {objects} segments, which cannot be moved in:",
                HumanBytes(bytes)
            ));
            report.findings.extend(files.iter().map(|(file, reason)| format!("{file}: {reason}.")));
            report.findings.push("Run the command again once that is mended.".to_owned());
        }
        Ok(report)
    }
}
