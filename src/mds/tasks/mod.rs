//! What an admin asks for and waits for. A task ends when its command goes away; the mover carries on.

mod drain;
mod fsck;
mod lost;
mod orphans;
mod scrub;
mod stage;
mod visit;
mod wait;

use std::convert::Infallible;
use std::time::Duration;

use fanfs_control::reports::TaskReport;
use fanfs_control::{Link, Progress, Task};
use parking_lot::Mutex;
use tokio::time::sleep;

pub use self::lost::LostFiles;
use super::MetadataServer;
use super::core::Core;
use super::error::FsError;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// After so many passes of the mover without progress, more will not help.
const FRUITLESS_PASSES_MAX: u64 = 4;

/// How far a task has come.
#[derive(Default)]
pub struct Meter(Mutex<Progress>);

impl Meter {
    pub fn set(&self, activity: &str, done: u64, total: u64) {
        *self.0.lock() = Progress { activity: activity.to_owned(), done, total };
    }

    /// Ends once the command has gone. One that shows no progress only refuses the call.
    pub async fn show(&self, link: &Link) -> Option<Infallible> {
        loop {
            sleep(PROGRESS_INTERVAL).await;
            let progress = self.0.lock().clone();
            if link.call(&progress).await.is_err() && link.connection().is_closed() {
                return None;
            }
        }
    }
}

impl MetadataServer {
    pub(super) async fn run_task(&self, task: Task, meter: &Meter) -> anyhow::Result<TaskReport> {
        match task {
            Task::Wait { path } => self.wait(&path, meter).await,
            Task::Drain(drives) => self.drain(&drives, meter).await,
            Task::Undrain(drives) => self.undrain(&drives).await,
            Task::Remove { drives, lose_data } => self.remove(&drives, lose_data, meter).await,
            Task::Stage { path, target, seconds } => {
                self.stage(&path, target, Duration::from_secs(seconds), meter).await
            }
            Task::Unstage { path } => self.unstage(&path, meter).await,
            Task::Retire { path, accepts_incomplete } => self.retire(&path, accepts_incomplete, meter).await,
            Task::Scrub => self.scrub(meter).await,
            Task::Check { discard_newer } => self.fsck(discard_newer, meter).await,
        }
    }

    /// Lets the mover work until nothing is `left`, or it can do no more. Gives what is left.
    async fn await_mover(
        &self,
        (meter, activity): (&Meter, &str),
        left: impl Fn(&mut Core) -> Result<u64, FsError>,
    ) -> Result<u64, FsError> {
        let (mut most, mut idle_from) = (0, u64::MAX);
        loop {
            let look = |core: &mut Core| {
                core.mover.wake();
                let is_unsettled = core.is_surveying() || core.tables.is_reviewing()?;
                let may_change = is_unsettled || core.cluster.is_unsure(core.now) || core.state.in_grace();
                Ok((left(core)?, is_unsettled, core.mover.fruitless_passes, may_change))
            };
            let (left, is_unsettled, passes, may_change) = self.durably(look).await?;
            idle_from = if may_change { passes } else { idle_from.min(passes) };
            if left == 0 && !is_unsettled || !may_change && passes >= idle_from + FRUITLESS_PASSES_MAX {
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
        let short =
            self.await_mover((meter, "repairing"), |core| Ok(core.tables.backlog()?.short_of_copies)).await?;
        let lost = self.durably(|core| core.tables.backlog()).await?.lost;
        if short > 0 {
            findings
                .push(format!("{short} segments are short of copies, and no other failure domain has room."));
        }
        if lost > 0 {
            findings.push(format!(
                "{lost} segments have no good copy within reach. `fanfs status` names their files."
            ));
        }
        Ok(TaskReport { succeeded: is_sound && short + lost == 0, findings })
    }
}
