//! Letting cached copies go: those whose staging has expired, and the least recently read on a drive that is filling.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_control::HEARTBEAT_INTERVAL;
use fanfs_layout::{DriveId, Timestamp};
use fanfs_rt::clock;
use tokio::time::{Instant, sleep};

use super::OBJECTS_PER_TURN;
use crate::MetadataServer;
use crate::cluster::{Duty, Fence, Reach};
use crate::core::Core;
use crate::data::{Cached, Expiry, Standing};
use crate::error::FsError;
use crate::tables::Table;

const TICK: Duration = Duration::from_millis(250);
/// By then a drive has reported the space that was freed.
const REPORT_DELAY: Duration = HEARTBEAT_INTERVAL.saturating_mul(2);
/// For a drive whose cached copies are all the last ones within reach.
const STUCK_REST: Duration = Duration::from_secs(5);

/// Why a drive's figures are not acted on yet.
#[derive(Clone, Copy)]
enum Pause {
    Deleting(Fence),
    Until(Instant),
}

impl Core {
    /// Says whether more may be due.
    fn expire_page(&mut self) -> Result<bool, FsError> {
        let now: Timestamp = clock::paced_now();
        let first: Option<Expiry> = self.tables.scan(&Table::Expiry.key(), &Table::Expiry.key(), 1)?.pop();
        if first.is_none_or(|first| first.at > now) {
            return Ok(false);
        }
        let page: Vec<Expiry> =
            self.tables.scan(&Table::Expiry.key(), &Table::Expiry.key(), OBJECTS_PER_TURN)?;
        for due in page.into_iter().filter(|expiry| expiry.at <= now) {
            self.tables.delete(&due.key());
            let Some(mut object) = self.tables.object(due.object)? else { continue };
            object.wishes.0.retain(|wish| wish.expiry().is_none_or(|until| until > now));
            self.put_object(&mut object)?;
            self.tables.keep();
        }
        self.mover.wake();
        Ok(true)
    }

    /// Adds what it frees to `freed`, and gives the last copy that it looked at.
    fn evict_page(
        &mut self,
        drive: DriveId,
        after: Option<Cached>,
        (wanted, freed): (u64, &mut u64),
    ) -> Result<Option<Cached>, FsError> {
        let prefix = Table::Cached.key().number(drive.0);
        let from = after.map_or(prefix.clone(), |last| last.key().bytes(&[0]));
        let page: Vec<Cached> = self.tables.scan(&prefix, &from, OBJECTS_PER_TURN)?;
        for cached in &page {
            let Some(mut object) = self.tables.object(cached.object)?.filter(|_| *freed < wanted) else {
                continue;
            };
            let replica =
                object.replica(drive).filter(|it| !it.is_durable() && it.standing == Standing::Current);
            if let Some(replica) = replica.filter(|_| self.needs_no_cache(&object))
                && !self.is_unchecked(&object)?
            {
                object.wishes.0.retain(|wish| !wish.is_met_by(&replica, &self.cluster));
                self.drop_copies(&mut object, &[drive]);
                self.put_object(&mut object)?;
                self.tables.keep();
                *freed += object.allocated_bytes.max(1);
            }
        }
        Ok(page.last().copied())
    }

    /// The drives that need evictions now, and how many bytes.
    fn crowded_drives(
        &mut self,
        pauses: &mut BTreeMap<DriveId, Pause>,
    ) -> Result<Vec<(DriveId, u64)>, FsError> {
        let (now, mut crowded) = (self.now, Vec::new());
        pauses.retain(|_, pause| match *pause {
            Pause::Deleting(fence) if self.cluster.is_in_force(fence, now) => {
                *pause = Pause::Until(now + REPORT_DELAY);
                true
            }
            Pause::Deleting(_) => true,
            Pause::Until(end) => now < end,
        });
        for drive in self.cluster.drives_with(|duty| duty != Duty::Removed) {
            if !pauses.contains_key(&drive) && self.cluster.reach(drive, now) == Reach::Serving {
                let cached_bytes = self.tables.drive_usage(drive)?.cached_bytes;
                self.cluster.note_evictable(drive, cached_bytes);
                let shortfall = self.cluster.shortfall_bytes(drive);
                crowded.extend((cached_bytes > 0 && shortfall > 0).then_some((drive, shortfall)));
            }
        }
        Ok(crowded)
    }
}

impl MetadataServer {
    async fn evict(&self, drive: DriveId, wanted_bytes: u64) -> Result<Pause, FsError> {
        let (mut freed, mut after) = (0, None);
        while freed < wanted_bytes
            && let Some(last) =
                self.in_turn(|core| core.evict_page(drive, after, (wanted_bytes, &mut freed))).await?
        {
            after = Some(last);
        }
        let core = &mut *self.lock();
        if freed == 0 {
            core.cluster.note_evictable(drive, 0);
            return Ok(Pause::Until(core.now + STUCK_REST));
        }
        self.metrics.evicted_bytes.inc_by(freed);
        Ok(Pause::Deleting(core.cluster.barrier(drive)))
    }

    /// Runs for as long as the server does. A step that fails has logged why.
    pub(super) async fn evict_copies(&self) {
        let mut pauses = BTreeMap::new();
        loop {
            sleep(TICK).await;
            for (drive, bytes) in self.transact(|core| core.crowded_drives(&mut pauses)).0.unwrap_or_default()
            {
                pauses.extend(self.evict(drive, bytes).await.ok().map(|pause| (drive, pause)));
            }
            let began = Instant::now();
            while self.in_turn(Core::expire_page).await == Ok(true) && began.elapsed() < TICK {}
        }
    }
}
