//! Making one copy at a time, at a pace that leaves room for clients.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use fanfs_layout::{FileId, ObjectId};
use fanfs_store::Sequence;
use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio::time::{Instant, sleep};

use super::copier::Copier;
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::tasks::Meter;

/// The copy rests for the calls that clients have made during a turn, and so leaves them up to two thirds of the time.
const REST_PER_CALL: Duration = Duration::from_micros(100);
const REST_PER_WORK: u32 = 2;
const REPAIR_PATIENCE: Duration = Duration::from_secs(60);
const REPAIR_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Workshop {
    /// Held while a tree is copied, and for each step of emptying the trash.
    pub bench: Mutex<()>,
    pub has_trash: Notify,
}

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct SnapshotState {
    pub(super) workshop: Arc<Workshop>,
}

/// The one copy that is being made. It clears up, also if the command goes away.
pub struct Job<'a> {
    server: &'a MetadataServer,
    workshop: &'a Workshop,
    _bench: MutexGuard<'a, ()>,
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let _freed_without_the_lock = {
            let core = &mut *self.server.lock();
            core.tables.paused = None;
            core.note_progress();
            core.tables.past.take()
        };
        self.workshop.has_trash.notify_one();
    }
}

impl<'a> Job<'a> {
    pub async fn begin(server: &'a MetadataServer, workshop: &'a Workshop, meter: &Meter) -> Self {
        meter.set("waiting for another snapshot or clone", 0, 0);
        Self { server, workshop, _bench: workshop.bench.lock().await }
    }

    /// A spare that stood in later would change the snapshot's bytes. One that cannot be repaired is still better than
    /// no second copy, so the wait has an end.
    async fn await_repairs(&self, objects: &[ObjectId]) -> Result<(), FsError> {
        let deadline = Instant::now() + REPAIR_PATIENCE;
        for &object in objects {
            while self.server.in_turn(|core| core.has_serving_spare(object)).await?
                && Instant::now() < deadline
            {
                self.server.lock().mover.wake();
                sleep(REPAIR_PAUSE).await;
            }
        }
        Ok(())
    }

    /// Ends the pause, and gives the top of a whole copy, which is still in the trash. Also gives the imported
    /// sources on which it depends.
    pub async fn copy(
        &self,
        top: FileId,
        is_frozen: bool,
        meter: &Meter,
    ) -> anyhow::Result<(FileId, Vec<String>)> {
        let begin = |core: &mut Core| {
            core.tables.paused = None;
            core.note_progress();
            Ok::<_, FsError>((Copier::begin(core, top, is_frozen)?, core.tables.totals(top)?.files))
        };
        let ((mut copier, copy), total) = self.server.transact(begin).0?;
        let (mut previous, mut calls) = (Sequence::default(), self.server.metrics.compound_count());
        loop {
            let turn = |core: &mut Core| match core.tables.past.as_ref().is_none_or(|past| past.is_spoilt) {
                true => Ok(None),
                false => copier.turn(core).map(Some),
            };
            let began = Instant::now();
            let (has_more, sequence) = self.server.transact(turn);
            let rest_max = began.elapsed() * REST_PER_WORK;
            if !has_more?.context("too much in the folder has changed while it was copied; try again")? {
                meter.set("making copies equal", 0, 0);
                self.await_repairs(&copier.with_spares).await?;
                return Ok((copy, Vec::from_iter(copier.sources)));
            }
            meter.set("copying metadata", copier.entries_done.min(total), total);
            // One commit overlaps the next turn. With more, other clients' commits would queue behind them.
            self.server.commits.durable(std::mem::replace(&mut previous, sequence)).await;
            tokio::task::yield_now().await;
            let earlier = std::mem::replace(&mut calls, self.server.metrics.compound_count());
            let rest = REST_PER_CALL.saturating_mul((calls - earlier) as u32).min(rest_max);
            if rest >= Duration::from_millis(1) {
                sleep(rest).await;
            }
        }
    }
}
