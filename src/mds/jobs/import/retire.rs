//! `source retire`: moving in all that still depends on a source, wherever it is by now.
//!
//! Each object that no rule gives a tier is given the default one, and the mover does the rest, also if the command
//! goes away. An object forgets its source once it has its copies, so no later rule can send it back there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use fanfs_control::reports::{TaskReport, counted};
use fanfs_control::{Location, Meter, Source};
use fanfs_layout::{Destination, DriveId, NamespacePath, ObjectId, Tier};
use futures_util::future::join_all;
use indicatif::HumanBytes;
use tokio::time::{Instant, sleep};

use super::Imports;
use super::ledger::{all_jobs, is_unfinished};
use super::sources::{Import, imports};
use crate::error::{FsError, quoted};
use crate::fs::Tx;
use crate::jobs::mover::{is_within, placing_obstacle};
use crate::limits::PAGE_ROWS;
use crate::namespace::path_of;
use crate::objects::{dependents, objects_on};
use crate::schema::{
    AdminState, Dependent, IMPORTS, INODES, Ledger, OBJECTS, Object, Priority, SOURCE_USAGE,
};
use crate::txn::Txn;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// While the mover works, looking at each object takes at most one part in this many of the time.
const REST_PER_WORK: u32 = 10;

/// What is left may be blocked for this long, which outlasts a node's restart.
const OBSTACLE_TIMEOUT: Duration = Duration::from_secs(20);

/// The mover may copy nothing for this long, although nothing is known to block it.
const STALL_TIMEOUT: Duration = Duration::from_mins(5);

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

/// An object that is still read from the source, and what is known to keep it there.
struct Straggler {
    object: Arc<Object>,
    obstacle: Option<String>,
}

fn is_from_within(object: &Object, address: &[u8]) -> bool {
    object.original().is_some_and(|original| {
        let top = original.source.address();
        is_within(&[top.strip_suffix(b"/").unwrap_or(top), &original.path].join(&b'/'), address)
    })
}

/// Gives those of the objects that still exist.
fn find_objects(
    txn: &mut Txn,
    ids: impl Iterator<Item = ObjectId> + Clone,
) -> Result<Vec<Arc<Object>>, FsError> {
    txn.preload(ids.clone().map(|id| OBJECTS.at(id)))?;
    ids.filter_map(|id| txn.find_object(id).transpose()).collect()
}

/// Gives the sources that have files within `address`, which are itself, those below it and those around it. Also gives
/// their bytes.
fn sources_touching(txn: &mut Txn, address: &[u8]) -> Result<(Vec<Source>, u64), FsError> {
    let mut usages = txn.scan_all(&SOURCE_USAGE.all())?;
    usages.retain(|it| is_within(it.source.address(), address) || is_within(address, it.source.address()));
    let bytes = usages.iter().map(|usage| usage.bytes).sum();
    Ok((usages.into_iter().map(|usage| usage.source).collect(), bytes))
}

fn note_retired(txn: &mut Txn, source: &Source) -> Result<(), FsError> {
    for job in txn.scan_all(&IMPORTS.all())? {
        if is_within(job.source.address(), source.address()) && txn.find_inode(job.top)?.is_some() {
            txn.put(&Ledger(job.top).retired(), &());
        }
    }
    Ok(())
}

/// Sets the moves of a page of objects going, but for those that lie outside the source at `address`.
fn urge_in(tx: &mut Tx, page: &[Dependent], address: &[u8]) -> Result<Vec<Straggler>, FsError> {
    let (mut stragglers, claims) = (Vec::new(), tx.fs().objects().claims());
    let mut objects = find_objects(tx, page.iter().map(|it| it.object))?;
    objects.retain(|object| is_from_within(object, address));
    tx.preload(objects.iter().map(|object| INODES.at(object.owner.file)))?;
    for mut object in objects {
        if object.wanted.destination == Destination::Unset {
            let default_tier = Destination::Drives(Tier::default());
            tx.objects().update(object.id, |it| it.object.wanted.destination = default_tier)?;
            tx.on_commit(|| claims.wake_mover());
            object = tx.object(object.id)?;
        }
        let is_lost = object.priority == Some(Priority::Lost);
        let obstacle = if is_lost { Some(IS_LOST.to_owned()) } else { placing_obstacle(tx, &object) };
        stragglers.push(Straggler { object, obstacle });
    }
    Ok(stragglers)
}

/// Gives the next objects with a replica on `drive`, and the one behind which there may be more.
fn page_on_drive(
    txn: &mut Txn,
    drive: DriveId,
    after: ObjectId,
) -> Result<(Vec<Arc<Object>>, Option<ObjectId>), FsError> {
    let ids = objects_on(txn, drive, after, PAGE_ROWS)?;
    Ok((find_objects(txn, ids.iter().copied())?, ids.get(PAGE_ROWS - 1).copied()))
}

fn is_out_of_reach(object: &Object, living: &BTreeSet<DriveId>) -> bool {
    let holders = object.drives_where(|replica| replica.has_acknowledged_bytes());
    object.is_sealed()
        && !object.is_undrained
        && object.sound_site().is_none()
        && !holders.iter().any(|holder| living.contains(holder))
}

impl Imports {
    /// Looks at all that depends on the source at `address`. With `rechecks`, what is taken for lost is looked for once
    /// more.
    async fn urge_all_in(&self, address: &[u8], rechecks: bool) -> Result<Remainder, FsError> {
        let (fs, mut left) = (&*self.fs, Remainder::default());
        for source in fs.commit(|tx| sources_touching(tx, address)).await?.0 {
            let mut last = None;
            while let page = fs.commit(|tx| dependents(tx, &source, last)).await?
                && !page.is_empty()
            {
                if rechecks {
                    let objects = fs.attempt(|tx| find_objects(tx, page.iter().map(|it| it.object))).await?;
                    let lost = objects.iter().filter(|object| object.sound_site().is_none());
                    join_all(lost.map(|object| self.mover.check_remote(object))).await;
                }
                for straggler in fs.commit(|tx| urge_in(tx, &page, address)).await? {
                    self.count_straggler(straggler, &mut left).await?;
                }
                last = page.last().copied();
            }
        }
        Ok(left)
    }

    async fn count_straggler(
        &self,
        Straggler { object, obstacle }: Straggler,
        left: &mut Remainder,
    ) -> Result<(), FsError> {
        left.objects += 1;
        left.bytes += object.length;
        left.blocked += u64::from(obstacle.is_some());
        left.lost += u64::from(object.priority == Some(Priority::Lost));
        let Some(original) = object.original().filter(|_| left.files.len() < FILES_NAMED_MAX) else {
            return Ok(());
        };
        let here = match self.fs.attempt(|tx| path_of(tx, object.owner.file)).await {
            Err(FsError::TooDeep) => String::new(),
            path => path?.map(|path| format!(" (here {})", quoted(&path))).unwrap_or_default(),
        };
        let name = format!("{:?}{here}", Location::Imported(original.clone()).to_string());
        left.files.entry(name).or_insert(obstacle.unwrap_or(IS_STALLED.to_owned()));
        Ok(())
    }

    async fn bytes_left(&self, address: &[u8]) -> Result<u64, FsError> {
        Ok(self.fs.attempt(|tx| sources_touching(tx, address)).await?.1)
    }

    /// Returns once nothing depends on the source, or gives what cannot be moved in.
    pub(super) async fn move_in(&self, source: &Source, meter: &Meter) -> Result<Option<Remainder>, FsError> {
        let address = source.address();
        let (total, activity) =
            (self.bytes_left(address).await?, format!("moving in from {}", quoted(source.address())));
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
            least = least.min(left.objects);
            moved = self.metrics.moved_bytes.get();
            if left.lost == left.objects
                || unblocked_at.elapsed() > OBSTACLE_TIMEOUT
                || moved_at.elapsed() > STALL_TIMEOUT
            {
                return Ok(Some(left));
            }
            let next_look = Instant::now() + (began.elapsed() * REST_PER_WORK).max(POLL_INTERVAL);
            while let bytes @ 1.. = self.bytes_left(address).await?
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
        let living = self.fs.cluster().living_drives(self.fs.db()).await;
        let drives = self.fs.cluster().view().drives_with(|admin_state| admin_state != AdminState::Removed);
        for drive in drives.into_iter().filter(|drive| !living.contains(drive)) {
            let mut after = Some(ObjectId::default());
            while let Some(last) = after {
                let (held, next) = self.fs.commit(|tx| page_on_drive(tx, drive, last)).await?;
                after = next;
                if held.iter().any(|object| is_out_of_reach(object, &living)) {
                    return Ok(Some(self.fs.cluster().view().describe(drive)));
                }
            }
        }
        Ok(None)
    }

    /// Gives the imports into `path`, or else those from it.
    async fn imports_named(&self, path: &[u8]) -> anyhow::Result<Vec<Import>> {
        let parsed = NamespacePath::parse(path);
        let is_into = |import: &Import| {
            parsed.is_some() && import.path.as_deref().and_then(NamespacePath::parse) == parsed
        };
        let is_from =
            |it: &Import| is_within(it.source.address(), path) && is_within(path, it.source.address());
        let imports = self.fs.commit(|tx| imports(tx)).await?;
        let (into, mut others): (Vec<_>, Vec<_>) = imports.into_iter().partition(is_into);
        others.retain(is_from);
        let named = if into.is_empty() { others } else { into };
        ensure!(!named.is_empty(), "nothing was imported into {}; see `fanfs source list`", quoted(path));
        Ok(named)
    }

    pub async fn retire(
        &self,
        path: &[u8],
        accepts_incomplete: bool,
        meter: &Meter,
    ) -> anyhow::Result<TaskReport> {
        meter.set("finding what depends on the source", 0, 0);
        self.mover.index_dependents().await?;
        let mut report = TaskReport { succeeded: true, findings: Vec::new() };
        for Import { source, .. } in self.imports_named(path).await? {
            let (name, holder) = (quoted(source.address()), Arc::new(()));
            let jobs = all_jobs(&self.fs).await?;
            for job in jobs.iter().filter(|job| is_within(job.source.address(), source.address())) {
                meter.set("waiting for an import from this source", 0, 0);
                self.hold(job.top, &holder).await;
                ensure!(
                    accepts_incomplete || !self.fs.commit(|tx| is_unfinished(tx, job.top)).await?,
                    "the last import of {} was cut short or had failures, so files may be only there. Run it again, \
                     or do without them with --accept-incomplete",
                    quoted(job.source.address())
                );
            }
            let Some(Remainder { objects, bytes, files, .. }) = self.move_in(&source, meter).await? else {
                self.fs.commit(|tx| note_retired(tx, &source)).await?;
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
                "{name} is still needed for {} in {}, which cannot be moved in:",
                HumanBytes(bytes),
                counted(objects, "segment", "segments")
            ));
            report.findings.extend(files.iter().map(|(file, reason)| format!("{file}: {reason}.")));
            report.findings.push("Run the command again once that is mended.".to_owned());
        }
        Ok(report)
    }
}
