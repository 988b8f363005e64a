//! The record of one file, directory, link or special file, and the rows that belong to it.

use bytes::Bytes;
use fanfs_layout::{FileId, ObjectId, Placement, SegmentIndex, Settings, Stripe, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::{xdr_struct, xdr_union};

use crate::acl::Acl;
use crate::error::FsError;

/// The cookies up to this one are reserved: RFC 8881 section 18.23.3.
const LAST_RESERVED_COOKIE: u64 = 2;

/// A ctime only rises while it is at most this far ahead of the clock, so a small step back keeps changes in order.
const CTIME_LEAD_SECONDS_MAX: i64 = 10;

/// The most extended attributes of one file. However long the names, listxattr(2) can return them all in its 64 KiB.
pub const XATTRS_MAX: usize = 255;

xdr_struct! {
    pub struct Inode {
        pub id: FileId,
        /// The twelve permission bits.
        pub mode: u32,
        pub uid: u32,
        pub gid: u32,
        pub links: u32,
        pub accessed: Timestamp,
        pub modified: Timestamp,
        pub changed: Timestamp,
        /// Rises with every change, whatever the clocks do.
        pub version: u64,
        pub created: Timestamp,
        /// The ACL, if it says more than the mode, which is kept in step with it.
        pub acl: Option<Acl>,
        pub has_xattrs: bool,
        /// The newest name. The root has none, nor has a file that is only kept because it is open.
        pub link: Option<ParentLink>,
        /// Where a file that is only kept because it is open still counts: the directory of its last name, or that of the
        /// nearest byte quota over it.
        pub last_directory: Option<FileId>,
        /// The inode is part of a snapshot, or is a `.snapshot` directory.
        pub is_read_only: bool,
        pub body: Body,
    }

    pub struct FileBody {
        /// While `unsealed_segments` is above zero, the data servers may know a larger one.
        pub size: u64,
        pub allocated_bytes: u64,
        pub stripe: Stripe,
        /// What policy asks for, as of the last review.
        pub placement: Placement,
        /// When it was last written or read, coarsely. Unlike the times that users see, it cannot be set.
        pub used: Timestamp,
        /// The idle time that sent it to a bucket. Reads do not take it below that; a write does.
        pub archived_idle_seconds: u64,
        /// When a rule on idle time may next apply: its place in [`super::DUE`].
        pub due: Option<Timestamp>,
        /// No segment has this index or a higher one.
        pub segment_limit: u32,
        pub unsealed_segments: u32,
        /// The first segment's drives have been told that the file may end beyond its object.
        pub first_is_not_last: bool,
        /// Lets the retry of an exclusive create know its own file.
        pub create_verifier: Option<[u8; 8]>,
    }

    #[derive(Copy)]
    pub struct DirectoryBody {
        pub parent: FileId,
        pub entries: u64,
        pub last_cookie: u64,
        /// The directory's `.snapshot`, which is not among its `entries`.
        pub snapshots: Option<FileId>,
    }

    #[derive(Copy)]
    pub struct Device {
        pub major: u32,
        pub minor: u32,
    }

    /// One name of an inode.
    pub struct ParentLink {
        pub directory: FileId,
        pub name: Bytes,
    }

    /// A place in a listing.
    #[derive(Copy, Default)]
    pub struct Cookie(pub u64);

    pub struct Entry {
        pub cookie: Cookie,
        pub file: FileId,
        pub name: Bytes,
    }

    pub struct XattrEntry {
        /// Rises along the list, so a listing can resume after it while other names come and go.
        pub cookie: Cookie,
        pub name: Bytes,
        pub value_bytes: u32,
    }

    pub struct SegmentRow {
        pub file: FileId,
        pub index: SegmentIndex,
        pub object: ObjectId,
    }

}

xdr_union! {
    pub enum Body {
        File(FileBody) = 1,
        Directory(DirectoryBody) = 2,
        Block(Device) = 3,
        Character(Device) = 4,
        Symlink(Bytes) = 5,
        Socket = 6,
        Fifo = 7,
    }

}

impl Body {
    pub fn empty_file(Settings { stripe, placement }: Settings, create_verifier: Option<[u8; 8]>) -> Self {
        Self::File(FileBody {
            size: 0,
            allocated_bytes: 0,
            stripe,
            placement,
            used: Timestamp::default(),
            archived_idle_seconds: 0,
            due: None,
            segment_limit: 0,
            unsealed_segments: 0,
            first_is_not_last: false,
            create_verifier,
        })
    }

    pub fn empty_directory(parent: FileId) -> Self {
        Self::Directory(DirectoryBody {
            parent,
            entries: 0,
            last_cookie: LAST_RESERVED_COOKIE,
            snapshots: None,
        })
    }

    fn not_a_file(&self) -> FsError {
        match self {
            Self::Directory(_) => FsError::IsDirectory,
            Self::Symlink(_) => FsError::IsSymlink,
            _ => FsError::IsSpecial,
        }
    }
}

impl DirectoryBody {
    pub fn has_had_entries(&self) -> bool {
        self.last_cookie > LAST_RESERVED_COOKIE
    }
}

impl Inode {
    pub fn is_directory(&self) -> bool {
        matches!(self.body, Body::Directory(_))
    }

    pub fn file(&self) -> Result<&FileBody, FsError> {
        match &self.body {
            Body::File(file) => Ok(file),
            other => Err(other.not_a_file()),
        }
    }

    pub fn file_mut(&mut self) -> Result<&mut FileBody, FsError> {
        match &mut self.body {
            Body::File(file) => Ok(file),
            other => Err(other.not_a_file()),
        }
    }

    pub fn directory(&self) -> Result<DirectoryBody, FsError> {
        match self.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(FsError::NotDirectory),
        }
    }

    pub fn directory_mut(&mut self) -> Result<&mut DirectoryBody, FsError> {
        match &mut self.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(FsError::NotDirectory),
        }
    }

    /// Gives a directory's `.snapshot`, if it has one.
    pub fn snapshot_directory(&self) -> Option<FileId> {
        self.directory().ok()?.snapshots
    }

    /// Gives the directory of the newest name.
    pub fn parent(&self) -> Option<FileId> {
        self.link.as_ref().map(|link| link.directory)
    }

    /// Gives the directory that a file's bytes count in.
    pub fn counted_in(&self) -> Option<FileId> {
        self.parent().or(self.last_directory)
    }

    /// Gives where a file's bytes count, and how many they are.
    pub fn charge(&self) -> Option<(FileId, u64)> {
        Some((self.counted_in()?, self.file().ok()?.allocated_bytes)).filter(|&(_, bytes)| bytes > 0)
    }

    /// Says whether this is a file with a segment that may take writes.
    pub fn is_unsealed(&self) -> bool {
        self.file().is_ok_and(|file| file.unsealed_segments > 0)
    }

    /// Gives the most segments that this inode can have.
    pub fn segment_limit(&self) -> usize {
        self.file().map_or(0, |file| file.segment_limit as usize)
    }

    pub fn size(&self) -> u64 {
        match &self.body {
            Body::File(file) => file.size,
            Body::Directory(_) => 4096,
            Body::Symlink(target) => target.len() as u64,
            _ => 0,
        }
    }

    pub fn note_change(&mut self, now: Timestamp) {
        // `now` may be the time of a write some while ago, or any that `utimes` has set. So only the clock can show that
        // a wrong one was at work, and correct it.
        let clock = if self.changed > now { clock::now() } else { now };
        let is_from_wrong_clock = self.changed.seconds > clock.seconds.saturating_add(CTIME_LEAD_SECONDS_MAX);
        self.changed = if is_from_wrong_clock { clock } else { now.but_after(self.changed) };
        self.version += 1;
    }

    pub fn note_modification(&mut self, now: Timestamp) {
        self.note_change(now);
        self.modified = self.changed;
    }
}
