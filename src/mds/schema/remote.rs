//! The records about copies outside the drives: in a bucket, or in the source that they were imported from.

use std::fmt;

use fanfs_control::{Original, Source, Stamp};
use fanfs_layout::{DriveId, Epoch, ObjectId, Tier};
use fanfs_xdr::{xdr_struct, xdr_union};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::quoted;

xdr_union! {
    pub enum Site {
        /// The epoch tells one upload's key from another's.
        Bucket { name: Tier, epoch: Epoch } = 0,
        Source(Original) = 1,
    }

    /// How far the index covers the objects that were stored before it existed.
    pub enum IndexedDependents {
        UpTo(ObjectId) = 0,
        Whole = 1,
    }

}

xdr_struct! {
    pub struct Remote {
        pub site: Site,
        /// The copy was found missing or changed, and has not been found good since.
        pub is_damaged: bool,
        /// The drive through which clients read the copy. It holds nothing, but keeps the fences.
        pub proxy_drive: Option<DriveId>,
    }

    /// A key that is to be deleted from a bucket.
    pub struct Erasure {
        pub bucket: Tier,
        pub object: ObjectId,
        pub epoch: Epoch,
        /// The epoch that an upload gave the object, if this is one.
        pub successor: Option<Epoch>,
    }

    pub struct BucketUsage {
        pub name: Tier,
        pub bytes: u64,
        pub objects: u64,
    }

    /// A digest that stands for one file of a source.
    #[derive(Copy)]
    pub struct SourceFile(pub u64);

    /// An object whose bytes are a range of a source's file.
    #[derive(Copy)]
    pub struct Dependent {
        pub file: SourceFile,
        pub object: ObjectId,
    }

    /// What depends on one source. A source on which nothing does has no such row.
    pub struct SourceUsage {
        pub source: Source,
        pub bytes: u64,
        pub objects: u64,
    }

}

impl fmt::Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket { name, .. } => write!(out, "bucket {name}"),
            Self::Source(original) => match &original.source {
                Source::Directory(path) => write!(out, "source {}", quoted(path)),
                Source::Prefix(bucket) => write!(out, "source {:?}", bucket.url),
            },
        }
    }
}

impl Site {
    /// Stands for a whole bucket.
    pub fn bucket(name: &Tier) -> Self {
        Self::Bucket { name: name.clone(), epoch: Epoch::default() }
    }
}

impl Remote {
    pub fn at(site: Site) -> Self {
        Self { site, is_damaged: false, proxy_drive: None }
    }

    pub fn imported(original: Original) -> Self {
        Self::at(Site::Source(original))
    }
}

impl SourceFile {
    /// Identifies a file in a source. A directory's file keeps this through a rename and any other change of its ctime
    /// alone.
    pub fn of(source: &Source, path: &[u8], stamp: &Stamp) -> Self {
        let identity = if let Source::Directory(_) = source { stamp.identity() } else { None };
        Self(xxh3_64(identity.unwrap_or(path)))
    }
}
