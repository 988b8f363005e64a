//! Storing an object together with everything that is derived from it: which drive holds what and how
//! much, and what the mover has to do.

use fanfs_layout::{DriveId, ObjectId, Placement, Tier, Timestamp};
use fanfs_xdr::{Xdr, xdr_struct};
use tracing::error;

use super::{Object, Site};
use crate::core::Core;
use crate::error::FsError;
use crate::mover::Rank;
use crate::tables::{Key, Table, Tables};

xdr_struct! {
    #[derive(Copy, Default)]
    pub struct DriveUsage {
        pub bytes: u64,
        pub objects: u64,
        /// The part of `bytes` that is in cached copies.
        pub cached_bytes: u64,
    }

    pub struct BucketUsage {
        pub name: Tier,
        pub bytes: u64,
        pub objects: u64,
    }

    /// A drive's cached copies are listed from the least recently read.
    #[derive(Copy)]
    pub struct Cached {
        pub drive: DriveId,
        pub read_at: Timestamp,
        pub object: ObjectId,
    }

    /// Staged objects are listed by their first expiry.
    #[derive(Copy)]
    pub struct Expiry {
        pub at: Timestamp,
        pub object: ObjectId,
    }
}

fn by_time(key: Key, time: Timestamp, object: ObjectId) -> Key {
    key.number(time.seconds.max(0) as u64).number(time.nanoseconds).number(object.0)
}

impl DriveUsage {
    pub fn durable_bytes(self) -> u64 {
        self.bytes.saturating_sub(self.cached_bytes)
    }
}

impl Cached {
    pub fn key(self) -> Key {
        by_time(Table::Cached.key().number(self.drive.0), self.read_at, self.object)
    }

    fn of(object: &Object, drive: DriveId) -> Option<Self> {
        Some(Self { drive, read_at: object.replica(drive)?.cached?, object: object.id })
    }
}

impl Expiry {
    pub fn key(self) -> Key {
        by_time(Table::Expiry.key(), self.at, self.object)
    }

    fn of(object: &Object) -> Option<Self> {
        Some(Self { at: object.first_expiry()?, object: object.id })
    }
}

pub fn object_key(id: ObjectId) -> Key {
    Table::Object.key().number(id.0)
}

fn holding_key(drive: DriveId, id: ObjectId) -> Key {
    Table::Holding.key().number(drive.0).number(id.0)
}

impl Tables {
    pub fn object(&mut self, id: ObjectId) -> Result<Option<Object>, FsError> {
        self.get(&object_key(id))
    }

    /// One that a segment refers to.
    pub(super) fn referenced_object(&mut self, id: ObjectId) -> Result<Object, FsError> {
        self.object(id)?.ok_or_else(|| {
            error!("the metadata store lacks the object {id}; run `fanfs fsck`");
            FsError::Io
        })
    }

    pub fn objects_after(&mut self, after: ObjectId, limit: usize) -> Result<Vec<Object>, FsError> {
        self.scan(&Table::Object.key(), &object_key(after.next()), limit)
    }

    pub fn held_on(
        &mut self,
        drive: DriveId,
        after: ObjectId,
        limit: usize,
    ) -> Result<Vec<ObjectId>, FsError> {
        self.scan(&Table::Holding.key().number(drive.0), &holding_key(drive, after.next()), limit)
    }

    /// The next objects that have a copy on `drive`, and where that page ends.
    pub fn holdings(
        &mut self,
        drive: DriveId,
        after: ObjectId,
        limit: usize,
    ) -> Result<(Vec<Object>, Option<ObjectId>), FsError> {
        let ids = self.held_on(drive, after, limit)?;
        // A fault in the index must not hold up the repair of other objects.
        let objects = ids.iter().filter_map(|&id| self.object(id).transpose());
        Ok((objects.collect::<Result<_, _>>()?, ids.last().copied()))
    }

    pub fn lists_holding(&mut self, drive: DriveId, id: ObjectId) -> Result<bool, FsError> {
        Ok(self.get::<ObjectId>(&holding_key(drive, id))?.is_some())
    }

    pub fn drive_usage(&mut self, drive: DriveId) -> Result<DriveUsage, FsError> {
        Ok(self.get(&Table::DriveUsage.key().number(drive.0))?.unwrap_or_default())
    }

    /// `old` must be the stored record.
    pub fn replace_object(
        &mut self,
        id: ObjectId,
        old: Option<&Object>,
        new: Option<&Object>,
    ) -> Result<(), FsError> {
        self.index_copies(id, old, new)?;
        self.index_chore(id, old, new)?;
        self.reindex(old.and_then(Expiry::of), new.and_then(Expiry::of), Expiry::key);
        self.count_in_buckets(old, new)?;
        self.index_dependent(old, new)?;
        match new {
            _ if old == new => {}
            Some(object) => self.put(&object_key(id), object),
            None => self.delete(&object_key(id)),
        }
        Ok(())
    }

    fn reindex<T: Xdr + Copy + Eq>(&mut self, old: Option<T>, new: Option<T>, key: fn(T) -> Key) {
        if old != new {
            old.inspect(|&old| self.delete(&key(old)));
            new.inspect(|&new| self.put(&key(new), &new));
        }
    }

    pub fn bucket_usages(&mut self) -> Result<Vec<BucketUsage>, FsError> {
        self.all(&Table::BucketUsage.key())
    }

    fn count_in_buckets(&mut self, old: Option<&Object>, new: Option<&Object>) -> Result<(), FsError> {
        fn share(object: Option<&Object>) -> Option<(&Tier, u64)> {
            let Site::Bucket { name, .. } = &object?.remote.as_ref()?.site else { return None };
            Some((name, object?.length))
        }
        for (share, change) in
            [(share(old), -1), (share(new), 1)].into_iter().filter(|_| share(old) != share(new))
        {
            let Some((name, length)) = share else { continue };
            let key = Table::BucketUsage.key().bytes(name.0.as_bytes());
            let (bytes, objects) = self.get::<BucketUsage>(&key)?.map_or((0, 0), |it| (it.bytes, it.objects));
            match (bytes.saturating_add_signed(change * length as i64), objects.saturating_add_signed(change))
            {
                (_, 0) => self.delete(&key),
                (bytes, objects) => self.put(&key, &BucketUsage { name: name.clone(), bytes, objects }),
            }
        }
        Ok(())
    }

    fn index_copies(
        &mut self,
        id: ObjectId,
        old: Option<&Object>,
        new: Option<&Object>,
    ) -> Result<(), FsError> {
        let bytes_on = |object: Option<&Object>, drive| {
            object.filter(|object| object.replica(drive).is_some()).map(|object| object.allocated_bytes)
        };
        let former = old.iter().flat_map(|old| old.replicas.iter());
        let added =
            new.iter().flat_map(|new| new.replicas.iter()).filter(|it| bytes_on(old, it.drive).is_none());
        for drive in former.chain(added).map(|replica| replica.drive) {
            let (before, after) = (bytes_on(old, drive), bytes_on(new, drive));
            let [was_cached, is_cached] = [old, new].map(|object| Cached::of(object?, drive));
            self.reindex(was_cached, is_cached, Cached::key);
            match (before, after) {
                _ if before == after && was_cached.is_some() == is_cached.is_some() => continue,
                (None, _) => self.put(&holding_key(drive, id), &id),
                (_, None) => self.delete(&holding_key(drive, id)),
                _ => {}
            }
            let DriveUsage { bytes, objects, cached_bytes } = self.drive_usage(drive)?;
            let moved = |sum: u64, before: Option<u64>, after: Option<u64>| {
                sum.saturating_add(after.unwrap_or(0)).saturating_sub(before.unwrap_or(0))
            };
            let usage = DriveUsage {
                bytes: moved(bytes, before, after),
                cached_bytes: moved(cached_bytes, was_cached.and(before), is_cached.and(after)),
                objects: (objects + u64::from(after.is_some())).saturating_sub(before.is_some().into()),
            };
            self.put(&Table::DriveUsage.key().number(drive.0), &usage);
        }
        Ok(())
    }
}

impl Core {
    /// Gives the record as it was. A change of phase or size must go through [`Self::put_owned`].
    pub fn put_object(&mut self, object: &mut Object) -> Result<Option<Object>, FsError> {
        let old = self.tables.object(object.id)?;
        object.rank = Rank::of(object, &self.cluster);
        object.is_undrained &= matches!(object.rank, Some(Rank::Undrained | Rank::Lost));
        self.tables.replace_object(object.id, old.as_ref(), Some(object)).map(|()| old)
    }

    /// Stores an object whose file's policy has changed.
    pub fn want(&mut self, object: &mut Object, wanted: &Placement) -> Result<(), FsError> {
        object.want(wanted);
        self.put_object(object).map(drop)
    }

    /// Removes the record alone.
    pub(super) fn forget_object(&mut self, id: ObjectId) -> Result<(), FsError> {
        let old = self.tables.referenced_object(id)?;
        self.tables.replace_object(id, Some(&old), None)
    }
}
