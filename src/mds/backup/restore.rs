//! Loading a backup, and disarming it.
//!
//! The drives hold what the lost store made of them after the backup. So the restored one must issue no id
//! that the lost one may have issued, and must not finish work that the lost one may have finished and
//! built upon.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use fanfs_control::{Action, BackupPage, Intent};
use fanfs_layout::{ObjectId, Timestamp};
use fanfs_store::{Hold, Store};
use fanfs_xdr::Xdr;

use super::read_record;
use crate::error::FsError;
use crate::fs::RestoreTime;
use crate::limits::ServerLimits;
use crate::objects::{objects_after, update_indexes};
use crate::schema::{
    CLIENTS, COUNTERS, ERASURES, Erasure, INTENTS, Object, Phase, ROOT, ReplicaState, Row, Rows, VOLUME,
};
use crate::txn::{Db, Retry, Txn};

const ROWS_PER_COMMIT: usize = 500;
/// The clocks of the machines that took the backup and that restore it may differ by this much.
const CLOCK_ERROR_MAX: Duration = Duration::from_secs(300);

pub struct Restoration {
    pub files: u64,
    /// The drives had not acknowledged this many truncations and punched holes. If they never got them, the bytes are
    /// back.
    pub dropped_truncations: u64,
}

pub(super) async fn restore(
    store: &Arc<Store>,
    mut pages: impl FnMut() -> anyhow::Result<BackupPage>,
    now: SystemTime,
) -> anyhow::Result<Restoration> {
    check_unused(store).await?;
    begin(store).await?;
    let taken_at = loop {
        let page = pages()?;
        store.import(&page.changes).await?;
        if page.is_last {
            break page.taken_at;
        }
    };
    let db = open_imported(store).await?;
    let dropped_truncations = disarm(&db, taken_at, now).await?;
    finish(&db, dropped_truncations).await
}

/// Refuses a store that is in use. A server that was started on a new disk has made a volume there, which holds nothing
/// and may go.
pub(super) async fn check_unused(store: &Store) -> anyhow::Result<()> {
    if store.hold().await? != Some(Hold::Restoring) {
        let counters = read_record(store, COUNTERS.at(())).await?.unwrap_or_default();
        ensure!(
            counters.last_file <= ROOT.0,
            "the store is not empty; name a new directory or database in `mds.store`"
        );
    }
    Ok(())
}

/// Empties the store, and keeps it from being served until [`finish`].
pub(super) async fn begin(store: &Store) -> anyhow::Result<()> {
    store.set_hold(Some(Hold::Restoring));
    Ok(store.clear().await?)
}

/// Opens the store for transactions. Every row must have been imported, since the counters are read only now.
pub(super) async fn open_imported(store: &Arc<Store>) -> anyhow::Result<Db> {
    Db::open(store.clone(), &ServerLimits::default()).await
}

/// Runs a transaction, which is durable after the next flush.
pub(super) async fn transact<T>(
    db: &Db,
    body: impl FnMut(&mut Txn) -> Result<T, FsError>,
) -> Result<T, FsError> {
    db.run(Retry::Never, body).await.provisional()
}

/// Makes the rows fit to meet drives that have moved on, and gives the number of truncations that it has dropped.
pub(super) async fn disarm(db: &Db, taken_at: Timestamp, now: SystemTime) -> anyhow::Result<u64> {
    if taken_at > Timestamp::from(now + CLOCK_ERROR_MAX) {
        bail!("the backup is from the future; set this machine's clock, from which new ids are derived");
    }
    read_record(db.store(), VOLUME.at(())).await?.context("the backup holds no volume")?;
    let time = RestoreTime::new(db, now).context("cannot choose new ids")?;

    // Clients must mount again.
    rewrite(db, CLIENTS.all(), |_, _| Ok(None)).await?;
    disarm_objects(db).await?;
    call_off_erasures(db).await?;
    let mut dropped_truncations = 0;
    rewrite(db, INTENTS.all(), |row, value| {
        let intent = row.decode(value).context("an intent is damaged")?;
        Ok(disarm_intent(intent, &mut dropped_truncations))
    })
    .await?;
    transact(db, |txn| time.advance_after_restore(txn, taken_at)).await?;
    Ok(dropped_truncations)
}

pub(super) async fn finish(db: &Db, dropped_truncations: u64) -> anyhow::Result<Restoration> {
    db.store().set_hold(None);
    db.commits().flush().await?;
    Ok(Restoration { files: db.ids().counters().files, dropped_truncations })
}

/// Replaces each of `rows`, or deletes it.
async fn rewrite<V: Xdr>(
    db: &Db,
    mut rows: Rows<V>,
    mut change: impl FnMut(&Row<V>, Bytes) -> anyhow::Result<Option<V>>,
) -> anyhow::Result<()> {
    loop {
        let page = transact(db, |txn| txn.scan_values(&rows, ROWS_PER_COMMIT)).await?;
        let Some((last, _)) = page.last() else { return Ok(()) };
        rows = rows.after(last);
        for (row, value) in page {
            let record = change(&row, value)?;
            transact(db, |txn| {
                txn.set(&row, record.as_ref());
                Ok(())
            })
            .await?;
        }
        db.commits().flush().await?;
    }
}

/// Gives what is left of an intent. A drive forgets old fences, so it cannot be relied on to ignore one that it has
/// carried out before.
fn disarm_intent(mut intent: Intent, dropped_truncations: &mut u64) -> Option<Intent> {
    match intent.action {
        Action::Delete => return None,
        // The segment waits for an answer, and learns the object's length from it.
        Action::Truncate { .. } | Action::Punch { .. } => {
            intent.action = Action::Seal;
            *dropped_truncations += 1;
        }
        Action::Seal | Action::MarkNotLast | Action::Release => {}
    }
    Some(intent)
}

async fn disarm_objects(db: &Db) -> anyhow::Result<()> {
    let mut after = ObjectId::default();
    while let objects = transact(db, |txn| objects_after(txn, after, ROWS_PER_COMMIT)).await?
        && let Some(last) = objects.last()
    {
        after = last.id;
        for old in objects {
            let new = disarm_object(&old);
            if new.as_ref() != Some(&old) {
                transact(db, |txn| {
                    txn.object(old.id)?;
                    txn.set_object(old.id, new.clone())?;
                    update_indexes(txn)
                })
                .await?;
            }
        }
        db.commits().flush().await?;
    }
    Ok(())
}

/// Gives what is left of an object. What the mover would delete may since have become a file's only replica, so it is
/// left behind as an orphan.
fn disarm_object(old: &Object) -> Option<Object> {
    let mut object = old.clone();
    let has_current = !object.drives(ReplicaState::Current).is_empty();
    object
        .replicas
        .0
        .retain(|it| it.state == ReplicaState::Current || !has_current && it.state != ReplicaState::Arriving);
    // An absent open object counts as never written, and so as a hole. Now it may also have been deleted.
    for replica in object.replicas.0.iter_mut().filter(|_| old.phase == Phase::Open) {
        replica.stored_length = replica.stored_length.max(old.length);
    }
    (object.references > 0).then_some(object)
}

/// Spares the keys that were to be deleted from buckets, since they may have become the only replicas. An object whose
/// upload was under way gets the epoch of its key back, by which `fsck` finds that.
async fn call_off_erasures(db: &Db) -> anyhow::Result<()> {
    while let page = transact(db, |txn| txn.scan(&ERASURES.all(), ROWS_PER_COMMIT)).await?
        && !page.is_empty()
    {
        for Erasure { object, epoch, successor, .. } in page {
            transact(db, |txn| {
                if let Some(old) =
                    txn.find_object(object)?.filter(|it| it.is_sealed() && Some(it.epoch) == successor)
                {
                    txn.set_object(object, Some(Object { epoch, ..Object::clone(&old) }))?;
                }
                txn.delete(&ERASURES.at((object, epoch)));
                update_indexes(txn)
            })
            .await?;
        }
        db.commits().flush().await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use fanfs_control::ObjectRef;
    use fanfs_layout::{ClusterId, DriveId, Epoch, Term};
    use fanfs_store::MemoryDisk;

    use super::*;
    use crate::schema::Volume;

    const DAY: Duration = Duration::from_secs(86_400);

    async fn backup_with(actions: &[Action]) -> BackupPage {
        let db = open_imported(&Store::in_memory().into()).await.unwrap();
        let volume =
            Volume { cluster: ClusterId([1; 16]), handle_key: [2; 32], term: Term(1), lease_seconds: 90 };
        let fill = transact(&db, |txn| {
            txn.put(&VOLUME.at(()), &volume);
            for (number, &action) in (1..).zip(actions) {
                let target = ObjectRef { object: ObjectId(number), stored_length: 0 };
                let intent = Intent { epoch: Epoch(number), target, action };
                txn.put(&INTENTS.at((DriveId(1), intent.epoch)), &intent);
            }
            Ok(())
        });
        fill.await.unwrap();
        db.store().export_page(1, true).await.unwrap()
    }

    #[tokio::test]
    async fn nothing_that_destroys_data_is_repeated() {
        let page = backup_with(&[
            Action::Delete,
            Action::Truncate { length: 1 },
            Action::Punch { offset: 0, length: 1 },
        ])
        .await;
        let store = Store::in_memory().into();
        let restoration = restore(&store, || Ok(page.clone()), SystemTime::now()).await.unwrap();
        let db = open_imported(&store).await.unwrap();
        let left = transact(&db, |txn| txn.scan_all(&INTENTS.all())).await.unwrap();
        assert_eq!(left.iter().map(|intent| intent.action).collect::<Vec<_>>(), [Action::Seal; 2]);
        assert_eq!(restoration.dropped_truncations, 2);
    }

    #[tokio::test]
    async fn a_later_restore_of_one_backup_passes_all_that_the_earlier_can_have_issued() {
        let (page, mut reached) = (backup_with(&[]).await, Vec::new());
        for now in [SystemTime::now(), SystemTime::now() + DAY] {
            let store = Store::in_memory().into();
            restore(&store, || Ok(page.clone()), now).await.unwrap();
            let volume = read_record(&store, VOLUME.at(())).await.unwrap().unwrap();
            let db = open_imported(&store).await.unwrap();
            let issue =
                transact(&db, |txn| Ok([volume.term.0.into(), txn.new_file_id().0, txn.new_object_id().0]));
            reached.push(issue.await.unwrap());
        }
        for (index, per_day) in
            [600, 100_000 * DAY.as_secs(), 100_000 * DAY.as_secs()].into_iter().enumerate()
        {
            assert!(reached[1][index] > reached[0][index] + per_day, "{reached:?}");
        }
    }

    #[tokio::test]
    async fn one_that_fails_leaves_a_store_that_only_another_restore_can_use() {
        let (page, disk) = (backup_with(&[]).await, MemoryDisk::default());
        let early = restore(&disk.open().into(), || Ok(page.clone()), SystemTime::now() - DAY).await;
        assert!(early.is_err_and(|error| error.to_string().contains("from the future")));
        assert_eq!(disk.open().hold().await.unwrap(), Some(Hold::Restoring));

        restore(&disk.open().into(), || Ok(page.clone()), SystemTime::now()).await.unwrap();
        assert_eq!(disk.open().hold().await.unwrap(), None);
    }
}
