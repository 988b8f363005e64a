//! Finds the objects on a disk in memory behind its drive's back, for tests that compare or damage them.

use std::collections::BTreeMap;
use std::ops::Range;

use fanfs_layout::ObjectId;
use futures_util::FutureExt;

use super::Loaded;
use super::identity::{IDENTITY, JOURNAL, bundle_name, pack_number};
use super::sums::{InlineSums, OBJECTS_PER_PACK, inline_sums_in_pack};
use crate::disk::memory::MemoryDisk;

pub struct Replica {
    pub disk: MemoryDisk,
    pub file: String,
    pub range: Range<usize>,
}

impl Replica {
    pub fn bytes(&self) -> Vec<u8> {
        self.disk.contents(&self.file).unwrap()[self.range.clone()].to_vec()
    }
}

pub fn replicas(disk: &MemoryDisk) -> BTreeMap<ObjectId, Replica> {
    let own = disk.objects().into_iter().map(|file| {
        let object = ObjectId(u64::from_str_radix(last_part(&file), 16).unwrap());
        let range = 0..disk.length(&file).unwrap();
        (object, Replica { disk: disk.clone(), file, range })
    });
    let bundled = published_sums(disk).into_iter().filter_map(|(object, inline)| {
        let extent = inline?.extent()?;
        let (file, start) = (bundle_name(extent.start.bundle()), extent.start.offset() as usize);
        let length = disk.length(&file)?;
        let range = start.min(length)..length.min(start + extent.length as usize);
        Some((object, Replica { disk: disk.clone(), file, range }))
    });
    own.chain(bundled).collect()
}

fn last_part(name: &str) -> &str {
    name.rsplit('/').next().unwrap()
}

fn published_sums(disk: &MemoryDisk) -> BTreeMap<ObjectId, Option<InlineSums>> {
    let mut sums = BTreeMap::new();
    if disk.names_in("bundles/").is_empty() {
        return sums;
    }
    for name in disk.names_in("sums/") {
        if let Some(pack) = pack_number(last_part(&name)) {
            let bytes = disk.contents(&name).unwrap();
            let packed = inline_sums_in_pack(ObjectId(pack * OBJECTS_PER_PACK), &bytes);
            sums.extend(packed.map(|(object, inline)| (object, Some(inline))));
        }
    }
    // A copy, which neither stalls nor uses up the disk's random numbers.
    let copy = MemoryDisk::new(0);
    for name in [IDENTITY, JOURNAL] {
        copy.plant(name, &disk.contents(name).unwrap());
    }
    let mut read = Box::pin(Loaded::read(copy));
    let loaded = std::iter::repeat_with(|| read.as_mut().now_or_never()).flatten().next();
    let journalled = loaded.unwrap().unwrap().unwrap().table.inline_sums();
    sums.extend(journalled.into_iter().map(|(object, inline)| (object, InlineSums::decode(object, &inline))));
    sums
}
