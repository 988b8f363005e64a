//! What is derived from objects: which drive holds what and how much, and what the mover has to do.

use fanfs_control::reports::Backlog;
use fanfs_layout::{DriveId, ObjectId, Tier};
use fanfs_xdr::Xdr;

use super::dependents::index_dependent;
use crate::error::FsError;
use crate::schema::{
    BACKLOG, BUCKET_USAGE, BucketUsage, Cached, DRIVE_USAGE, DriveUsage, Expiry, OBJECTS, Object, Priority,
    REPLICAS_BY_DRIVE, Row, Site, WORK_ITEMS, WorkItem, WorkTotals,
};
use crate::txn::{Changed, Txn};

/// Brings every index in line with the objects that the transaction has changed. It is called once, before the commit.
pub fn update_indexes(txn: &mut Txn) -> Result<(), FsError> {
    for (id, Changed { old, new }) in txn.changed_objects() {
        let (old, new) = (old.as_deref(), new.as_deref());
        index_replicas(txn, id, old, new)?;
        index_work(txn, id, old, new)?;
        let expiry = |object: &Object| Some(Expiry { at: object.first_expiry()?, object: id });
        reindex(txn, old.and_then(expiry), new.and_then(expiry), Expiry::row);
        count_in_buckets(txn, old, new)?;
        index_dependent(txn, old, new)?;
    }
    Ok(())
}

fn reindex<T: Xdr + Copy + Eq>(txn: &mut Txn, old: Option<T>, new: Option<T>, row: fn(T) -> Row<T>) {
    if old == new {
        return;
    }
    if let Some(old) = old {
        txn.delete(&row(old));
    }
    if let Some(new) = new {
        txn.put(&row(new), &new);
    }
}

fn index_replicas(
    txn: &mut Txn,
    id: ObjectId,
    old: Option<&Object>,
    new: Option<&Object>,
) -> Result<(), FsError> {
    let bytes_on = |object: Option<&Object>, drive| {
        object.filter(|object| object.replica(drive).is_some()).map(|object| object.allocated_bytes)
    };
    let former = old.iter().flat_map(|old| old.replicas.iter());
    let added = new.iter().flat_map(|new| new.replicas.iter()).filter(|it| bytes_on(old, it.drive).is_none());
    for drive in former.chain(added).map(|replica| replica.drive) {
        let (before, after) = (bytes_on(old, drive), bytes_on(new, drive));
        let [was_cached, is_cached] = [old, new]
            .map(|object| Some(Cached { drive, read_at: object?.replica(drive)?.cached?, object: id }));
        reindex(txn, was_cached, is_cached, Cached::row);
        if before == after && was_cached.is_some() == is_cached.is_some() {
            continue;
        }
        if before.is_some() != after.is_some() {
            txn.set(&REPLICAS_BY_DRIVE.at((drive, id)), after.map(|_| &id));
        }
        let row = DRIVE_USAGE.at(drive);
        let DriveUsage { bytes, objects, cached_bytes } = txn.get_for_update(&row)?.unwrap_or_default();
        let moved = |sum: u64, before: Option<u64>, after: Option<u64>| {
            sum.saturating_add(after.unwrap_or(0)).saturating_sub(before.unwrap_or(0))
        };
        let usage = DriveUsage {
            bytes: moved(bytes, before, after),
            cached_bytes: moved(cached_bytes, was_cached.and(before), is_cached.and(after)),
            objects: (objects + u64::from(after.is_some())).saturating_sub(before.is_some().into()),
        };
        txn.put(&row, &usage);
    }
    Ok(())
}

fn index_work(
    txn: &mut Txn,
    object: ObjectId,
    old: Option<&Object>,
    new: Option<&Object>,
) -> Result<(), FsError> {
    let [old, new] = [old, new].map(|it| Some((it?.priority?, it?.allocated_bytes)));
    for (entry, change) in [(old, -1), (new, 1)].into_iter().filter(|_| old != new) {
        let Some((priority, bytes)) = entry else { continue };
        let (item, row) = (WorkItem { priority, object }, BACKLOG.at(priority));
        let totals = txn.get_for_update(&row)?.unwrap_or_default();
        txn.put(
            &row,
            &WorkTotals {
                objects: totals.objects.saturating_add_signed(change),
                bytes: totals.bytes.saturating_add_signed(change * bytes as i64),
            },
        );
        txn.set(&item.row(), (change > 0).then_some(&item));
    }
    Ok(())
}

fn count_in_buckets(txn: &mut Txn, old: Option<&Object>, new: Option<&Object>) -> Result<(), FsError> {
    fn share(object: Option<&Object>) -> Option<(&Tier, u64)> {
        let Site::Bucket { name, .. } = &object?.remote.as_ref()?.site else { return None };
        Some((name, object?.length))
    }
    for (share, change) in
        [(share(old), -1), (share(new), 1)].into_iter().filter(|_| share(old) != share(new))
    {
        let Some((name, length)) = share else { continue };
        let row = BUCKET_USAGE.at(&name.0);
        let (bytes, objects) = txn.get_for_update(&row)?.map_or((0, 0), |it| (it.bytes, it.objects));
        let usage = BucketUsage {
            name: name.clone(),
            bytes: bytes.saturating_add_signed(change * length as i64),
            objects: objects.saturating_add_signed(change),
        };
        txn.set(&row, (usage.objects > 0).then_some(&usage));
    }
    Ok(())
}

/// Gives how much a drive holds, without a lock.
pub fn drive_usage(txn: &mut Txn, drive: DriveId) -> Result<DriveUsage, FsError> {
    Ok(txn.peek(&DRIVE_USAGE.at(drive))?.unwrap_or_default())
}

/// Gives how much work has this priority, without a lock.
pub fn work_totals(txn: &mut Txn, priority: Priority) -> Result<WorkTotals, FsError> {
    Ok(txn.peek(&BACKLOG.at(priority))?.unwrap_or_default())
}

/// Gives how many objects are not as they should be. The figures are of one moment.
pub fn backlog(txn: &mut Txn) -> Result<Backlog, FsError> {
    use Priority::{Lost, Misplaced, OneCopy, ThreeCopies, TwoCopies, Uncached, Undrained, Unstaged};
    txn.preload(
        [OneCopy, TwoCopies, ThreeCopies, Undrained, Misplaced, Uncached, Unstaged, Lost]
            .map(|it| BACKLOG.at(it)),
    )?;
    let mut count = |priorities: &[Priority]| {
        priorities
            .iter()
            .map(|&it| Ok(txn.get(&BACKLOG.at(it))?.unwrap_or_default().objects))
            .sum::<Result<_, FsError>>()
    };
    Ok(Backlog {
        short_of_copies: count(&[OneCopy, TwoCopies, ThreeCopies])?,
        undrained: count(&[Undrained])?,
        misplaced: count(&[Misplaced])?,
        uncached: count(&[Uncached, Unstaged])?,
        lost: count(&[Lost])?,
    })
}

/// Gives the mover's next work items, most urgent first.
pub fn work_items(txn: &mut Txn, after: Option<WorkItem>, limit: usize) -> Result<Vec<WorkItem>, FsError> {
    txn.scan(&after.map_or(WORK_ITEMS.all(), |last| WORK_ITEMS.all().after(&last.row())), limit)
}

/// Gives the next objects by id, without their locks.
pub fn objects_after(txn: &mut Txn, after: ObjectId, limit: usize) -> Result<Vec<Object>, FsError> {
    txn.scan(&OBJECTS.all().after(&OBJECTS.at(after)), limit)
}

/// Gives the next objects that have a replica on `drive`.
pub fn objects_on(
    txn: &mut Txn,
    drive: DriveId,
    after: ObjectId,
    limit: usize,
) -> Result<Vec<ObjectId>, FsError> {
    txn.scan(&REPLICAS_BY_DRIVE.under(drive).after(&REPLICAS_BY_DRIVE.at((drive, after))), limit)
}
