//! Small objects that arrive whole share a file, a *bundle*, and its syncs. Creating and syncing a file for each would
//! cost more than their bytes do.
//!
//! An object's inline checksums name its extent. Extents are appended, never changed and never used twice: an object
//! that is to change gets a file of its own, and the extent that it leaves becomes a hole.
//!
//! A move into or out of a bundle is one record, and the table shows it only once that is durable. So a checkpoint
//! never stores an extent that recovery would cut off, nor forgets one that recovery would have to free.

mod append;
mod leave;
mod redo;
mod spare;

use std::io;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use fanfs_layout::ObjectId;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use self::append::Parcel;
pub use self::leave::IfUnreadable;
pub use self::redo::BundleSteps;
use super::Drive;
use super::body::Body;
use super::error::is_unreadable;
use super::identity::{BUNDLES, bundle_name};
use super::open_files::OpenFiles;
use super::sums::{INLINE_COVERED_BYTES, InlineSums};
use crate::disk::{Disk, IfMissing};
use crate::journal::Extent;

#[derive(Clone, Copy, Debug)]
pub struct Bundling {
    /// The size of the largest object that is bundled. Its checksums must all be inline.
    pub object_bytes_max: u64,
    /// The length at which a bundle is full.
    pub bundle_bytes: u64,
}

impl Default for Bundling {
    fn default() -> Self {
        Self { object_bytes_max: INLINE_COVERED_BYTES, bundle_bytes: 256 << 20 }
    }
}

pub struct Bundles<D: Disk> {
    disk: D,
    files: OpenFiles<D>,
    /// A permit for each move that a snapshot has room to carry. They also bound the two lists.
    moves: Semaphore,
    arrivals: Mutex<Vec<Parcel<D::File>>>,
    arrived: Notify,
    /// The extents that are left and not yet freed.
    vacated: Mutex<Vec<Extent>>,
    freeing: tokio::sync::Mutex<()>,
    has_spare: AtomicBool,
}

impl<D: Disk> Bundles<D> {
    pub fn new(disk: D, open_max: usize, moves_max: usize) -> Self {
        Self {
            files: OpenFiles::new(disk.clone(), bundle_name, open_max),
            disk,
            moves: Semaphore::new(moves_max),
            arrivals: Mutex::default(),
            arrived: Notify::new(),
            vacated: Mutex::default(),
            freeing: tokio::sync::Mutex::new(()),
            has_spare: AtomicBool::new(false),
        }
    }

    /// The bundle's file, which is created if need be. So is its directory, for which a full drive of format 1 would
    /// have no room at its start.
    async fn file_to_fill(&self, bundle: u64) -> io::Result<D::File> {
        match self.files.get(bundle, IfMissing::Create).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.disk.make_directories(vec![BUNDLES.to_owned()]).await?;
                Ok(self.files.get(bundle, IfMissing::Create).await?.0)
            }
            opened => Ok(opened?.0),
        }
    }

    /// The bundle's file, or `None` if it is gone or its inode is damaged.
    async fn file(&self, bundle: u64) -> io::Result<Option<D::File>> {
        match self.files.get(bundle, IfMissing::Fail).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound || is_unreadable(&error) => Ok(None),
            opened => Ok(Some(opened?.0)),
        }
    }

    /// The bytes of an extent, or `None` if its bundle is gone.
    pub async fn body(&self, extent: Extent) -> io::Result<Option<Body<D::File>>> {
        Ok(self.file(extent.start.bundle()).await?.map(|file| Body::Bundled(file, extent)))
    }
}

impl<D: Disk> Drive<D> {
    /// The object's published inline checksums, encoded, or no bytes if it has none.
    pub(super) async fn published_sums(&self, object: ObjectId, pack: IfMissing) -> io::Result<Bytes> {
        let pending = self.table.lock().inline(object);
        match pending {
            Some(inline) => Ok(inline),
            None => self.packs.read(object, pack).await,
        }
    }

    /// The extent and the checksums of an object that is bundled. One whose checksums are damaged cannot be found.
    pub(super) async fn find_bundled(&self, object: ObjectId) -> io::Result<Option<(Extent, InlineSums)>> {
        let inline = match self.published_sums(object, IfMissing::Fail).await {
            Err(error) if is_unreadable(&error) => return Ok(None),
            inline => InlineSums::decode(object, &inline?),
        };
        Ok(inline.and_then(|inline| Some((inline.extent()?, inline))))
    }
}
