//! Loading a backup, and disarming it.
//!
//! The drives hold what the lost store made of them after the backup. So the restored one must issue no id
//! that the lost one may have issued, and must not finish work that the lost one may have finished and
//! built upon.

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use fanfs_control::{Action, BackupPage, Intent};
use fanfs_layout::{ObjectId, Timestamp};
use fanfs_store::{Hold, key_after};
use fanfs_xdr::Xdr;

use crate::data::{Object, Phase, Standing};
use crate::error::FsError;
use crate::tables::{Table, Tables};

const ROWS_PER_COMMIT: usize = 500;
/// Between the clocks of the machines that took the backup and that restore it.
const CLOCK_ERROR_MAX: Duration = Duration::from_secs(300);

pub struct Restoration {
    pub files: u64,
    /// Truncations and punched holes that the drives had not acknowledged. If they never got them, the
    /// bytes are back.
    pub dropped_cuts: u64,
}

pub async fn restore(
    tables: &mut Tables,
    mut pages: impl FnMut() -> anyhow::Result<BackupPage>,
    now: SystemTime,
) -> anyhow::Result<Restoration> {
    check_unused(tables)?;
    begin(tables).await?;
    let taken_at = loop {
        let page = pages()?;
        tables.store().import(&page.changes).await?;
        if page.is_last {
            break page.taken_at;
        }
    };
    let dropped_cuts = disarm(tables, taken_at, now).await?;
    finish(tables, dropped_cuts).await
}

/// A server that was started on a new disk has made a volume there, which holds nothing and may go.
pub(super) fn check_unused(tables: &mut Tables) -> anyhow::Result<()> {
    ensure!(
        tables.store().hold()? == Some(Hold::Restoring) || tables.is_unused()?,
        "the store is not empty; name a new folder or database in `mds.store`"
    );
    Ok(())
}

/// Empties the store, and keeps it from being served until [`finish`].
pub(super) async fn begin(tables: &mut Tables) -> anyhow::Result<()> {
    let store = tables.store();
    store.set_hold(Some(Hold::Restoring));
    store.finish();
    Ok(store.clear().await?)
}

/// Gives the number of cuts that it dropped.
pub(super) async fn disarm(tables: &mut Tables, taken_at: Timestamp, now: SystemTime) -> anyhow::Result<u64> {
    if taken_at > Timestamp::from(now + CLOCK_ERROR_MAX) {
        bail!("the backup is from the future; set this machine's clock, from which new ids are derived");
    }
    // Clients must mount again.
    rewrite(tables, Table::Client, |_| Ok(None)).await?;
    let mut after = ObjectId::default();
    while let objects = tables.objects_after(after, ROWS_PER_COMMIT)?
        && let Some(last) = objects.last()
    {
        after = last.id;
        objects.into_iter().try_for_each(|object| disarm_object(tables, object))?;
        tables.keep();
        tables.store().commits().flush().await?;
    }
    while tables.call_off_erasures()? {
        tables.store().commits().flush().await?;
    }
    let mut dropped_cuts = 0;
    rewrite(tables, Table::Intent, |row| disarm_intent(row, &mut dropped_cuts)).await?;
    tables.leap(taken_at, now).context("cannot choose new ids")?;
    Ok(dropped_cuts)
}

pub(super) async fn finish(tables: &mut Tables, dropped_cuts: u64) -> anyhow::Result<Restoration> {
    tables.store().set_hold(None);
    tables.keep();
    tables.store().commits().flush().await?;
    Ok(Restoration { files: tables.counters()?.files, dropped_cuts })
}

/// Replaces each row of a table, or deletes it.
async fn rewrite(
    tables: &mut Tables,
    table: Table,
    mut change: impl FnMut(Bytes) -> anyhow::Result<Option<Bytes>>,
) -> anyhow::Result<()> {
    let (store, mut from) = (tables.store(), Vec::new());
    loop {
        let rows = store.scan(&[table as u8], &from, ROWS_PER_COMMIT)?;
        let Some((last, _)) = rows.last() else { return Ok(()) };
        from = key_after(last);
        for (key, value) in rows {
            match change(value)? {
                Some(value) => store.put(&key, value),
                None => store.delete(&key),
            }
        }
        store.finish();
        store.commits().flush().await?;
    }
}

/// A drive forgets old fences, so it cannot be relied on to ignore an intent that it has carried out before.
fn disarm_intent(row: Bytes, dropped_cuts: &mut u64) -> anyhow::Result<Option<Bytes>> {
    let mut intent = Intent::from_bytes(row).context("an intent is damaged")?;
    match intent.action {
        Action::Delete => return Ok(None),
        // The segment waits for an answer, and learns the object's length from it.
        Action::Truncate { .. } | Action::Punch { .. } => {
            intent.action = Action::Seal;
            *dropped_cuts += 1;
        }
        Action::Seal | Action::MarkNotLast | Action::Release => {}
    }
    Ok(Some(intent.to_bytes()))
}

/// What the mover would delete may since have become a file's only copy. It is left behind as an orphan.
fn disarm_object(tables: &mut Tables, old: Object) -> Result<(), FsError> {
    let mut object = old.clone();
    let has_current = !object.drives(Standing::Current).is_empty();
    object
        .replicas
        .0
        .retain(|it| it.standing == Standing::Current || !has_current && it.standing != Standing::Arriving);
    // An absent open object counts as never written, and so as a hole. Now it may also have been deleted.
    for replica in object.replicas.0.iter_mut().filter(|_| old.phase == Phase::Open) {
        replica.stored_length = replica.stored_length.max(old.length);
    }
    tables.replace_object(old.id, Some(&old), (object.references > 0).then_some(&object))
}

#[cfg(test)]
mod tests {
    use fanfs_control::{Backup, ObjectRef};
    use fanfs_layout::Epoch;
    use fanfs_store::{MemoryDisk, Store};

    use super::*;
    use crate::volume::Volume;

    const DAY: Duration = Duration::from_secs(86_400);

    fn backup_with(actions: &[Action]) -> BackupPage {
        let mut tables = Tables::new(Store::in_memory());
        Volume::begin_term(&mut tables, 90, fanfs_rt::clock::now()).unwrap();
        for (number, &action) in (1..).zip(actions) {
            let target = ObjectRef { object: ObjectId(number), stored_length: 0 };
            let intent = Intent { epoch: Epoch(number), target, action };
            tables.put(&Table::Intent.key().number(number), &intent);
        }
        tables.keep();
        tables.backup_page(Backup { id: 1, is_first: true }).unwrap()
    }

    #[tokio::test]
    async fn nothing_that_destroys_data_is_repeated() {
        let page = backup_with(&[
            Action::Delete,
            Action::Truncate { length: 1 },
            Action::Punch { offset: 0, length: 1 },
        ]);
        let mut tables = Tables::new(Store::in_memory());
        let restoration = restore(&mut tables, || Ok(page.clone()), SystemTime::now()).await.unwrap();
        let left: Vec<Intent> = tables.all(&Table::Intent.key()).unwrap();
        assert_eq!(left.iter().map(|intent| intent.action).collect::<Vec<_>>(), [Action::Seal; 2]);
        assert_eq!(restoration.dropped_cuts, 2);
    }

    #[tokio::test]
    async fn a_later_restore_of_one_backup_passes_all_that_the_earlier_can_have_issued() {
        let (page, mut reached) = (backup_with(&[]), Vec::new());
        for now in [SystemTime::now(), SystemTime::now() + DAY] {
            let mut tables = Tables::new(Store::in_memory());
            restore(&mut tables, || Ok(page.clone()), now).await.unwrap();
            let volume = tables.volume().unwrap().unwrap();
            reached.push([
                volume.term.0.into(),
                tables.new_file_id().unwrap().0,
                tables.new_object_id().unwrap().0,
            ]);
        }
        for (index, per_day) in
            [600, 100_000 * DAY.as_secs(), 100_000 * DAY.as_secs()].into_iter().enumerate()
        {
            assert!(reached[1][index] > reached[0][index] + per_day, "{reached:?}");
        }
    }

    #[tokio::test]
    async fn one_that_fails_leaves_a_store_that_only_another_restore_can_use() {
        let (page, disk) = (backup_with(&[]), MemoryDisk::default());
        let mut tables = Tables::new(disk.open());
        let early = restore(&mut tables, || Ok(page.clone()), SystemTime::now() - DAY).await;
        assert!(early.is_err_and(|error| error.to_string().contains("from the future")));
        assert_eq!(disk.open().hold().unwrap(), Some(Hold::Restoring));

        restore(&mut Tables::new(disk.open()), || Ok(page.clone()), SystemTime::now()).await.unwrap();
        assert_eq!(disk.open().hold().unwrap(), None);
    }
}
