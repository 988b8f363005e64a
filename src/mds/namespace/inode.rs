//! The record of one file, folder, link or special file.

use std::sync::Arc;

use bytes::Bytes;
use fanfs_layout::{FileId, Placement, Settings, Stripe, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::{xdr_struct, xdr_union};

use super::Home;
use super::acl::Acl;
use crate::error::FsError;
use crate::tables::{Key, Table, Tables};

/// RFC 8881 section 18.23.3.
const LAST_RESERVED_COOKIE: u64 = 2;
/// A ctime only rises while it is at most this far ahead of the clock, so a small step back keeps changes in order.
const CTIME_LEAD_SECONDS_MAX: i64 = 10;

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
        /// Only if it says more than the mode, which is kept in step with it.
        pub acl: Option<Acl>,
        pub has_xattrs: bool,
        /// Its newest name. The root has none, nor has what is only kept because it is open.
        pub home: Option<Home>,
        /// Where a file that is only kept because it is open still counts: the folder of its last name, or that of the
        /// nearest byte quota over it.
        pub last_folder: Option<FileId>,
        /// It is part of a snapshot, or the folder that holds some.
        pub is_frozen: bool,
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
        /// When a rule on idle time may next apply: its place in [`Table::Due`].
        pub due: Option<Timestamp>,
        /// No segment has this index or a higher one.
        pub segment_limit: u32,
        pub unsealed_segments: u32,
        /// The first segment's drives have been told that the file may end beyond its object.
        pub outgrown: bool,
        /// Lets the retry of an exclusive create know its own file.
        pub create_verifier: Option<[u8; 8]>,
    }

    #[derive(Copy)]
    pub struct FolderBody {
        pub parent: FileId,
        pub entries: u64,
        pub last_cookie: u64,
        /// Its `.snapshot`, which is not among its `entries`.
        pub shelf: Option<FileId>,
    }

    #[derive(Copy)]
    pub struct Device {
        pub major: u32,
        pub minor: u32,
    }
}

xdr_union! {
    pub enum Body {
        File(FileBody) = 1,
        Folder(FolderBody) = 2,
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
            outgrown: false,
            create_verifier,
        })
    }

    pub fn empty_folder(parent: FileId) -> Self {
        Self::Folder(FolderBody { parent, entries: 0, last_cookie: LAST_RESERVED_COOKIE, shelf: None })
    }

    fn not_a_file(&self) -> FsError {
        match self {
            Self::Folder(_) => FsError::IsFolder,
            Self::Symlink(_) => FsError::IsSymlink,
            _ => FsError::IsSpecial,
        }
    }
}

impl FolderBody {
    pub fn has_had_entries(&self) -> bool {
        self.last_cookie > LAST_RESERVED_COOKIE
    }
}

impl Inode {
    pub fn is_directory(&self) -> bool {
        matches!(self.body, Body::Folder(_))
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

    pub fn folder(&self) -> Result<FolderBody, FsError> {
        match self.body {
            Body::Folder(folder) => Ok(folder),
            _ => Err(FsError::NotFolder),
        }
    }

    pub fn size(&self) -> u64 {
        match &self.body {
            Body::File(file) => file.size,
            Body::Folder(_) => 4096,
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

pub fn inode_key(id: FileId) -> Key {
    Table::Inode.key().number(id.0)
}

impl Tables {
    fn stored_inode(&mut self, id: FileId) -> Result<Option<Inode>, FsError> {
        match self.recent_inode(id) {
            Some(inode) => Ok(Some(Inode::clone(inode))),
            None => self.get(&inode_key(id)),
        }
    }

    pub fn inode(&mut self, id: FileId) -> Result<Inode, FsError> {
        self.stored_inode(id)?.ok_or(FsError::Stale)
    }

    /// For an operation that only looks, at an inode that the next one is likely to want too.
    pub fn view_inode(&mut self, id: FileId) -> Result<Arc<Inode>, FsError> {
        if let Some(inode) = self.recent_inode(id) {
            return Ok(inode.clone());
        }
        let inode = Arc::<Inode>::new(self.get(&inode_key(id))?.ok_or(FsError::Stale)?);
        self.recent.add(inode.clone());
        Ok(inode)
    }

    pub fn put_inode(&mut self, inode: &Inode) {
        if inode.file().is_ok()
            && let Ok(old) = self.stored_inode(inode.id)
        {
            self.recount(old.as_ref(), Some(inode));
        }
        self.put(&inode_key(inode.id), inode);
    }

    /// Spares the search for an earlier record.
    pub fn put_new_inode(&mut self, inode: &Inode) {
        self.recount(None, Some(inode));
        self.put(&inode_key(inode.id), inode);
    }

    pub fn delete_inode(&mut self, inode: &Inode) -> Result<(), FsError> {
        let stored = self.stored_inode(inode.id)?;
        self.recount(stored.as_ref(), None);
        self.close_account(inode);
        self.delete_xattrs(inode)?;
        self.unschedule(inode);
        self.delete(&inode_key(inode.id));
        self.retire_file_id()
    }
}
