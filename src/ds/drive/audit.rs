//! What scrubbing and fsck ask of a drive.

use std::ops::Range;

use super::identity::{SHARDS, object_name, shard_name, shard_of};
use super::{Drive, DriveError};
use crate::control::{ListedObject, ObjectRef, ObjectState, PAGE_OBJECTS_MAX, Page};
use crate::ds::disk::Disk;
use crate::layout::ObjectId;

impl<D: Disk> Drive<D> {
    pub async fn verify(&self, target: ObjectRef, _: Range<u64>) -> Result<ObjectState, DriveError> {
        Ok(self.probe(&[target]).await?[0])
    }

    /// The objects after `cursor`, by folder and then by id. Files with other names are left out.
    pub async fn list(&self, cursor: Option<ObjectId>) -> Result<Page, DriveError> {
        self.check_working()?;
        let place = |object| (shard_of(object), object);
        let mut objects = Vec::new();
        for shard in cursor.map_or(0, shard_of)..SHARDS {
            let names = self.disk.names(&shard_name(shard)).await?;
            let ids = names.iter().filter_map(|name| {
                let object = ObjectId(u64::from_str_radix(name, 16).ok()?);
                (shard_of(object) == shard && object.to_string() == *name).then_some(object)
            });
            objects.extend(ids.filter(|&object| Some(place(object)) > cursor.map(place)));
            if objects.len() >= PAGE_OBJECTS_MAX {
                break;
            }
        }
        objects.sort_unstable_by_key(|&object| place(object));
        objects.truncate(PAGE_OBJECTS_MAX);
        let next = objects.get(PAGE_OBJECTS_MAX - 1).copied();
        let sizes = self.disk.allocated_bytes(objects.iter().copied().map(object_name).collect()).await?;
        let listed = objects.into_iter().zip(sizes);
        let listed =
            listed.filter_map(|(object, bytes)| Some(ListedObject { object, allocated_bytes: bytes? }));
        Ok(Page { objects: listed.collect(), next })
    }
}
