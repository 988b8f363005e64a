//! Storing an object together with everything that is derived from it: which drive holds what and how
//! much, and what the mover has to do.

use tracing::error;

use super::Object;
use crate::layout::{DriveId, ObjectId, Placement};
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::mover::Rank;
use crate::mds::tables::{Key, Table, Tables};
use crate::xdr::xdr_struct;

xdr_struct! {
    #[derive(Copy, Default)]
    pub struct DriveUsage {
        pub bytes: u64,
        pub objects: u64,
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

    /// The next objects that have a copy on `drive`, and where that page ends.
    pub fn holdings(
        &mut self,
        drive: DriveId,
        after: ObjectId,
        limit: usize,
    ) -> Result<(Vec<Object>, Option<ObjectId>), FsError> {
        let ids: Vec<ObjectId> =
            self.scan(&Table::Holding.key().number(drive.0), &holding_key(drive, after.next()), limit)?;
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
        self.index_chore(id, old.and_then(|old| old.rank), new.and_then(|new| new.rank))?;
        match new {
            _ if old == new => {}
            Some(object) => self.put(&object_key(id), object),
            None => self.delete(&object_key(id)),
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
            match (before, after) {
                _ if before == after => continue,
                (None, _) => self.put(&holding_key(drive, id), &id),
                (_, None) => self.delete(&holding_key(drive, id)),
                _ => {}
            }
            let DriveUsage { bytes, objects } = self.drive_usage(drive)?;
            let usage = DriveUsage {
                bytes: bytes.saturating_add(after.unwrap_or(0)).saturating_sub(before.unwrap_or(0)),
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
        self.tables.replace_object(object.id, old.as_ref(), Some(object)).map(|()| old)
    }

    /// Stores an object whose file's policy has changed.
    pub fn want(&mut self, object: &mut Object, wanted: &Placement) -> Result<(), FsError> {
        object.wanted = if object.is_shared() { object.wanted.for_both(wanted) } else { wanted.clone() };
        self.put_object(object).map(drop)
    }

    /// Removes the record alone.
    pub(super) fn forget_object(&mut self, id: ObjectId) -> Result<(), FsError> {
        let old = self.tables.referenced_object(id)?;
        self.tables.replace_object(id, Some(&old), None)
    }
}
