//! Loading a backup, and disarming it.
//!
//! The drives hold what the lost store made of them after the backup. So the restored one must issue no id
//! that the lost one may have issued, and must not finish work that the lost one may have finished and
//! built upon.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;

use crate::control::{Action, BackupPage};
use crate::layout::{FileId, Timestamp};
use crate::mds::cluster::PendingIntent;
use crate::mds::tables::{Table, Tables};
use crate::store::Hold;
use crate::xdr::Xdr;

const ROWS_PER_COMMIT: usize = 500;
/// Between the clocks of the machines that took the backup and that restore it.
const CLOCK_ERROR_MAX: Duration = Duration::from_secs(300);

pub struct Restoration {
    pub taken_at: SystemTime,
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
    let store = tables.store();
    ensure!(
        store.hold()? == Some(Hold::Restoring) || store.scan(b"", b"", 1)?.is_empty(),
        "the store is not empty; name a new folder or database in `mds.store`"
    );
    store.set_hold(Some(Hold::Restoring));
    store.finish();
    store.clear().await?;
    let taken_at = loop {
        let page = pages()?;
        store.import(&page).await?;
        if page.is_last {
            break page.taken_at;
        }
    };
    if taken_at > Timestamp::from(now + CLOCK_ERROR_MAX) {
        bail!("the backup is from the future; set this machine's clock, from which new ids are derived");
    }

    // Clients must mount again.
    rewrite(tables, Table::Client, |_| Ok(None)).await?;
    // A copy that was in the making may have become a file's only one.
    rewrite(tables, Table::Scratch, |_| Ok(None)).await?;
    for files in tables.all::<FileId>(&Table::Unsealed.key())?.chunks(ROWS_PER_COMMIT) {
        files.iter().try_for_each(|&file| expect_written(tables, file))?;
        tables.store().commits().flush().await?;
    }
    let mut dropped_cuts = 0;
    rewrite(tables, Table::Intent, |row| disarm(row, &mut dropped_cuts)).await?;
    tables.leap(taken_at, now).context("cannot choose new ids")?;
    tables.store().set_hold(None);
    tables.keep();
    tables.store().commits().flush().await?;
    let taken_at = UNIX_EPOCH + Duration::from_secs(taken_at.seconds.max(0) as u64);
    Ok(Restoration { taken_at, files: tables.counters()?.files, dropped_cuts })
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
        from = [&last[..], &[0]].concat();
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
fn disarm(row: Bytes, dropped_cuts: &mut u64) -> anyhow::Result<Option<Bytes>> {
    let mut pending = PendingIntent::from_bytes(row).context("an intent is damaged")?;
    match pending.intent.action {
        Action::Delete => return Ok(None),
        // The segment waits for an answer, and learns the object's length from it.
        Action::Cut { .. } | Action::Punch { .. } => {
            pending.intent.action = Action::Seal;
            *dropped_cuts += 1;
        }
        Action::Seal | Action::Outgrow | Action::Release => {}
    }
    Ok(Some(pending.to_bytes()))
}

/// An open segment whose object is absent counts as never written, and so as a hole. Now it may also have
/// been deleted, so what was heard of it has to count as stored.
fn expect_written(tables: &mut Tables, file: FileId) -> anyhow::Result<()> {
    let inode = tables.inode(file)?;
    for mut segment in tables.segments(&inode)?.into_iter().filter(|segment| !segment.is_sealed()) {
        segment.stored_length = segment.stored_length.max(segment.length);
        tables.put(&Table::Segment.key().number(file.0).number(segment.index.0), &segment);
    }
    tables.keep();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::{Backup, Intent, ObjectRef};
    use crate::layout::{Epoch, ObjectId, SegmentIndex};
    use crate::mds::volume::Volume;
    use crate::store::{MemoryDisk, Store};

    const DAY: Duration = Duration::from_secs(86_400);

    fn backup_with(actions: &[Action]) -> BackupPage {
        let mut tables = Tables::new(Store::in_memory());
        Volume::begin_term(&mut tables, 90, crate::clock::now()).unwrap();
        for (number, &action) in (1..).zip(actions) {
            let target = ObjectRef { object: ObjectId(number), stored_length: 0 };
            let intent = Intent { epoch: Epoch(number), target, action };
            let pending = PendingIntent { file: FileId(2), segment: SegmentIndex(0), intent };
            tables.put(&Table::Intent.key().number(number), &pending);
        }
        tables.keep();
        tables.backup_page(Backup { id: 1, is_first: true }).unwrap()
    }

    #[tokio::test]
    async fn nothing_that_destroys_data_is_repeated() {
        let page =
            backup_with(&[Action::Delete, Action::Cut { length: 1 }, Action::Punch { offset: 0, length: 1 }]);
        let mut tables = Tables::new(Store::in_memory());
        let restoration = restore(&mut tables, || Ok(page.clone()), SystemTime::now()).await.unwrap();
        let left: Vec<PendingIntent> = tables.all(&Table::Intent.key()).unwrap();
        assert_eq!(left.iter().map(|pending| pending.intent.action).collect::<Vec<_>>(), [Action::Seal; 2]);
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
