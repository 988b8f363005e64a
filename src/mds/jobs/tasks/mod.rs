//! What an admin asks for and waits for. A task ends when its command goes away; the mover carries on.

mod audit;
mod checks;
mod drain;
mod fsck;
mod lost;
mod orphans;
mod scrub;
mod settle;
mod stage;
mod visit;
mod wait;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::reports::{TaskReport, counted};
use fanfs_control::{Meter, Task};
use fanfs_layout::DriveId;
use parking_lot::Mutex;
use tokio::time::sleep;

use self::lost::LostFiles;
use crate::error::FsError;
use crate::fs::FileSystem;
use crate::io::DataPath;
use crate::jobs::import::Imports;
use crate::jobs::mover::Mover;
use crate::objects::backlog;
use crate::report::json;
use crate::schema::AdminState;
use crate::shipping::Shipping;
use crate::txn::Txn;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// After so many passes of the mover without progress, more will not help.
const FRUITLESS_PASSES_MAX: u64 = 4;

pub struct Tasks {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    mover: Arc<Mover>,
    imports: Arc<Imports>,
    shipping: Option<Arc<Shipping>>,
    lost_files: Mutex<LostFiles>,
    /// Whether an `fsck` is running. Only one at a time can watch for changes.
    is_auditing: AtomicBool,
}

impl Tasks {
    pub fn new(
        fs: Arc<FileSystem>,
        io: Arc<DataPath>,
        mover: Arc<Mover>,
        imports: Arc<Imports>,
        shipping: Option<Arc<Shipping>>,
    ) -> Self {
        Self {
            fs,
            io,
            mover,
            imports,
            shipping,
            lost_files: Mutex::default(),
            is_auditing: AtomicBool::new(false),
        }
    }

    pub async fn answer(&self, task: Task, meter: &Meter) -> anyhow::Result<Bytes> {
        json(&self.perform(task, meter).await?)
    }

    pub async fn perform(&self, task: Task, meter: &Meter) -> anyhow::Result<TaskReport> {
        match task {
            Task::Wait { path } => self.wait(&path, meter).await,
            Task::Drain(drives) => self.drain(&drives, meter).await,
            Task::Undrain(drives) => self.undrain(&drives).await,
            Task::Remove { drives, lose_data } => self.remove(&drives, lose_data, meter).await,
            Task::Stage { path, target, seconds } => {
                self.stage(&path, target, Duration::from_secs(seconds), meter).await
            }
            Task::Unstage { path } => self.unstage(&path, meter).await,
            Task::Retire { path, accepts_incomplete } => {
                self.imports.retire(&path, accepts_incomplete, meter).await
            }
            Task::Scrub => self.scrub(meter).await,
            Task::Check { discard_newer } => self.fsck(discard_newer, meter).await,
        }
    }

    fn wake_mover(&self) {
        self.fs.objects().claims().wake_mover();
    }

    /// Says whether the mover's index may lack work, because drives are being rescanned or files reviewed.
    fn is_index_behind(&self) -> bool {
        self.mover.is_rescanning() || self.fs.policies().pending_sweep().is_some()
    }

    fn drives_in_use(&self) -> Vec<DriveId> {
        self.fs.cluster().view().drives_with(|state| state != AdminState::Removed)
    }

    async fn living_drives(&self) -> BTreeSet<DriveId> {
        self.fs.cluster().living_drives(self.fs.db()).await
    }

    async fn living_among(&self, drives: &BTreeSet<DriveId>) -> BTreeSet<DriveId> {
        self.fs.cluster().living_among(self.fs.db(), drives).await
    }

    /// Lets the mover work until nothing is `left`, or it can do no more. Gives what is left.
    async fn await_mover(
        &self,
        meter: &Meter,
        activity: &str,
        left: impl Fn(&mut Txn) -> Result<u64, FsError>,
    ) -> Result<u64, FsError> {
        let (mut most, mut idle_from) = (0, u64::MAX);
        loop {
            self.wake_mover();
            // These come before the count, which a rescan that ends in between would have raised.
            let (is_behind, passes) = (self.is_index_behind(), self.mover.fruitless_passes());
            let may_change =
                is_behind || self.fs.cluster().view().is_unsure() || self.fs.state().grace().lasts();
            let left = self.fs.commit(|tx| left(tx)).await?;
            idle_from = if may_change { passes } else { idle_from.min(passes) };
            if left == 0 && !is_behind || !may_change && passes >= idle_from + FRUITLESS_PASSES_MAX {
                return Ok(left);
            }
            most = most.max(left);
            meter.set(activity, most - left, most);
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Repairs what can be, and adds what is still at risk to the report.
    async fn conclude_repairs(
        &self,
        mut findings: Vec<String>,
        is_sound: bool,
        meter: &Meter,
    ) -> anyhow::Result<TaskReport> {
        let short = self.await_mover(meter, "repairing", |txn| Ok(backlog(txn)?.short_of_copies)).await?;
        let lost = self.fs.commit(|tx| backlog(tx)).await?.lost;
        if short > 0 {
            let short = counted(short, "segment is", "segments are");
            findings.push(format!("{short} short of copies, and no other failure domain has room."));
        }
        if lost > 0 {
            let lost = counted(lost, "segment has", "segments have");
            findings.push(format!("{lost} no good copy within reach. `fanfs status` names their files."));
        }
        Ok(TaskReport { succeeded: is_sound && short + lost == 0, findings })
    }
}

/// Gives the report of a task that has succeeded.
fn success(finding: String) -> TaskReport {
    TaskReport { succeeded: true, findings: vec![finding] }
}
