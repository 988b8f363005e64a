//! The objects that a drive has, for fsck.

use std::collections::BTreeMap;
use std::io;

use fanfs_control::{ListedObject, PAGE_OBJECTS_MAX, Page};
use fanfs_layout::ObjectId;

use super::error::is_unreadable;
use super::identity::{
    IDS_PER_RUN, SHARDS, object_name, pack_directory_name, pack_number, shard_name, shard_of,
};
use super::sums::{BLOCK_BYTES, InlineSums, OBJECTS_PER_PACK, inline_sums_in_pack};
use super::{Drive, DriveError};
use crate::disk::{Disk, IfMissing};
use crate::journal::Extent;

/// How many neighbouring shards have their objects in the same packs.
const SHARDS_PER_PACK: u64 = OBJECTS_PER_PACK / IDS_PER_RUN;

/// Objects in the order of a listing, which is by shard, with the extents of those that are bundled.
type Listed = BTreeMap<(u64, ObjectId), Option<Extent>>;

fn position(object: ObjectId) -> (u64, ObjectId) {
    (shard_of(object), object)
}

impl<D: Disk> Drive<D> {
    /// The objects after `cursor`, by shard and then by id. Files with other names are left out.
    pub async fn list(&self, cursor: Option<ObjectId>) -> Result<Page, DriveError> {
        self.check_working()?;
        let mut listed = Listed::new();
        let (first_shard, mut packs) = (cursor.map_or(0, shard_of), Vec::new());
        // Before the packs, to which a checkpoint moves them. They are newer than what the packs have.
        let pending =
            BTreeMap::from_iter(self.table.lock().inline_sums().into_iter().map(|(object, inline)| {
                (position(object), InlineSums::decode(object, &inline).and_then(|inline| inline.extent()))
            }));
        for shard in first_shard..SHARDS {
            if shard == first_shard || shard.is_multiple_of(SHARDS_PER_PACK) {
                packs = self.packs_of(shard).await?;
            }
            let mut found = self.packed_objects(shard, &packs, cursor, &pending).await?;
            found.extend(pending.range((shard, ObjectId(0))..=(shard, ObjectId(u64::MAX))));
            found.retain(|_, extent| extent.is_some());
            // After the bundled ones, so that one which gets its own file meanwhile is not missed.
            for object in self.objects_with_files(shard).await? {
                found.entry(position(object)).or_default();
            }
            listed.extend(found.into_iter().filter(|(at, _)| Some(*at) > cursor.map(position)));
            if listed.len() >= PAGE_OBJECTS_MAX {
                break;
            }
        }
        let page = Vec::from_iter(
            listed.into_iter().map(|((_, object), extent)| (object, extent)).take(PAGE_OBJECTS_MAX),
        );
        let next = page.get(PAGE_OBJECTS_MAX - 1).map(|&(object, _)| object);
        let files =
            page.iter().filter(|(_, extent)| extent.is_none()).map(|&(object, _)| object_name(object));
        let mut file_bytes = self.disk.allocated_bytes(files.collect()).await?.into_iter();
        let objects = page.into_iter().filter_map(|(object, extent)| {
            let allocated_bytes = match extent {
                Some(extent) => extent.length.next_multiple_of(BLOCK_BYTES),
                None => file_bytes.next()??,
            };
            Some(ListedObject { object, allocated_bytes })
        });
        Ok(Page { objects: objects.collect(), next })
    }

    async fn objects_with_files(&self, shard: u64) -> io::Result<Vec<ObjectId>> {
        let names = self.disk.names(&shard_name(shard)).await?;
        let objects = names.iter().filter_map(|name| {
            let object = ObjectId(u64::from_str_radix(name, 16).ok()?);
            (shard_of(object) == shard && object.to_string() == *name).then_some(object)
        });
        Ok(objects.collect())
    }

    /// The packs that have a run of the shard's objects, in order.
    async fn packs_of(&self, shard: u64) -> io::Result<Vec<u64>> {
        let mut packs = Vec::new();
        for first in (shard / SHARDS_PER_PACK..SHARDS).step_by((SHARDS / SHARDS_PER_PACK) as usize) {
            let names = self.disk.names(&pack_directory_name(first)).await?;
            packs.extend(
                names.iter().filter_map(|name| pack_number(name)).filter(|pack| pack % SHARDS == first),
            );
        }
        packs.sort_unstable();
        Ok(packs)
    }

    /// The shard's objects after `cursor` that `packs` show as bundled and that are not `pending`, until they fill a
    /// page.
    async fn packed_objects(
        &self,
        shard: u64,
        packs: &[u64],
        cursor: Option<ObjectId>,
        pending: &Listed,
    ) -> io::Result<Listed> {
        let (mut found, is_later) = (Listed::new(), |object| Some(position(object)) > cursor.map(position));
        for start in packs.iter().filter_map(|pack| pack.checked_mul(OBJECTS_PER_PACK)) {
            let first = ObjectId(start + shard % SHARDS_PER_PACK * IDS_PER_RUN);
            if found.len() >= PAGE_OBJECTS_MAX || !is_later(ObjectId(first.0 + (IDS_PER_RUN - 1))) {
                continue;
            }
            let run = match self.packs.read_run(first, IDS_PER_RUN, IfMissing::Fail).await {
                // Whoever verifies those objects finds that.
                Err(error) if is_unreadable(&error) => continue,
                run => run?,
            };
            let sums = inline_sums_in_pack(first, &run).filter(|&(object, _)| is_later(object));
            let objects = sums.map(|(object, inline)| (position(object), inline.extent()));
            found.extend(objects.filter(|(at, extent)| extent.is_some() && !pending.contains_key(at)));
        }
        Ok(found)
    }
}
