//! Where an object's bytes lie. Offsets count from the start of the object.

use std::io;

use fanfs_control::Sought;
use fanfs_layout::ObjectId;

use super::DriveError;
use super::identity::{bundle_name, object_name};
use super::sums::{BLOCK_BYTES, Source};
use crate::disk::{Disk, FileStatus};
use crate::journal::Extent;

#[derive(Clone)]
pub enum Body<F> {
    Own(F),
    /// A part of a bundle, which is never changed.
    Bundled(F, Extent),
}

impl<F> Body<F> {
    pub fn own(&self) -> Option<&F> {
        if let Self::Own(file) = self { Some(file) } else { None }
    }

    /// The file to change. Whoever changes an object has taken it out of its bundle first.
    pub fn to_change(&self) -> Result<&F, DriveError> {
        self.own().ok_or(DriveError::Lost)
    }

    pub fn status<D: Disk<File = F>>(&self, disk: &D) -> io::Result<FileStatus> {
        match self {
            Self::Own(file) => disk.status(file),
            Self::Bundled(file, extent) => {
                let bundle = disk.status(file)?;
                let length = bundle.length.saturating_sub(extent.start.offset()).min(extent.length);
                Ok(FileStatus { length, allocated_bytes: length.next_multiple_of(BLOCK_BYTES), ..bundle })
            }
        }
    }

    /// Reads a range, which is short only at the end of the object.
    pub async fn read<D: Disk<File = F>>(
        &self,
        disk: &D,
        object: ObjectId,
        (offset, count): (u64, usize),
        source: Source,
    ) -> io::Result<Vec<u8>> {
        let (file, offset, count) = match self {
            Self::Own(file) => (file, offset, count),
            Self::Bundled(file, Extent { start, length }) => {
                (file, start.offset() + offset, count.min(length.saturating_sub(offset) as usize))
            }
        };
        match (source, self) {
            (Source::Cache, _) => disk.read(file, offset, count).await,
            (Source::Medium, Self::Own(_)) => disk.read_medium(&object_name(object), offset, count).await,
            (Source::Medium, Self::Bundled(_, extent)) => {
                disk.read_medium(&bundle_name(extent.start.bundle()), offset, count).await
            }
        }
    }

    /// Finds data or a hole, as [`Disk::seek`] does. A bundled object has no holes.
    pub async fn seek<D: Disk<File = F>>(
        &self,
        disk: &D,
        offset: u64,
        sought: Sought,
    ) -> io::Result<Option<u64>> {
        match self {
            Self::Own(file) => disk.seek(file, offset, sought).await,
            Self::Bundled(_, Extent { length, .. }) => {
                Ok((offset < *length).then_some(if sought == Sought::Data { offset } else { *length }))
            }
        }
    }
}
