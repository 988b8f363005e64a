//! What imports remember from one run to the next.
//!
//! A record belongs to a name in the source, whatever becomes of the file here. So its key has the id of the
//! first folder that was made for its parent, the *origin*, which outlives a rename or a removal.

use bytes::Bytes;
use fanfs_control::Source;
use fanfs_control::import::{Item, Owner};
use fanfs_layout::{FileId, Timestamp};
use fanfs_xdr::xdr_struct;

use crate::error::FsError;
use crate::namespace::Inode;
use crate::tables::{Key, Table, Tables};

xdr_struct! {
    /// One source and the folder that it is imported into. It outlives that folder, as files may have left it.
    pub struct Job {
        pub top: FileId,
        pub source: Source,
        /// For objects, like `mode`.
        pub owner: Owner,
        pub mode: u32,
        /// Unless the top folder has attributes of its own.
        pub record: Option<Record>,
        /// How many names the last complete run found.
        pub names: u64,
    }

    /// A digest of all that an import takes from a source's file.
    #[derive(Copy)]
    pub struct Print(pub [u8; 16]);

    pub struct Record {
        pub name: Bytes,
        pub file: FileId,
        pub print: Print,
        /// As the import left it: a folder's attributes as a digest, or the version of anything else.
        pub baseline: u64,
        pub shape: Shape,
    }

    /// What tells a folder's file from another that has taken its name, once no object has its stamp any more.
    #[derive(Copy)]
    pub struct Identity {
        /// A digest of its size, inode number and mtime.
        pub digest: u64,
        pub born: Option<Timestamp>,
    }

    /// The file that was made for one with hard links, which has the same print under each name.
    #[derive(Copy)]
    pub struct Twin {
        pub file: FileId,
        pub baseline: u64,
    }
}

fanfs_xdr::xdr_union! {
    #[derive(Copy)]
    pub enum Shape {
        Single = 0,
        Linked = 1,
        Folder { origin: FileId, modified: Timestamp } = 2,
    }
}

impl Job {
    /// Gives an object the owner and the mode that it lacks. A folder can be entered by whoever may read.
    pub fn dressed(&self, item: Item) -> Item {
        let mode = if item.is_directory() { self.mode | 0o700 | (self.mode & 0o444) >> 2 } else { self.mode };
        if let Source::Prefix(_) = self.source { Item { mode, owner: self.owner, ..item } } else { item }
    }
}

impl Record {
    pub fn is_directory(&self) -> bool {
        matches!(self.shape, Shape::Folder { .. })
    }
}

fn jobs_key() -> Key {
    Table::Import.key().bytes(b"j")
}

impl Tables {
    pub(super) fn jobs(&mut self) -> Result<Vec<Job>, FsError> {
        self.all(&jobs_key())
    }

    pub fn has_imports(&mut self) -> Result<bool, FsError> {
        Ok(!self.scan::<Job>(&jobs_key(), &jobs_key(), 1)?.is_empty())
    }

    /// Whether `source retire` has succeeded for the import into this folder.
    pub(super) fn is_retired(&mut self, top: FileId) -> Result<bool, FsError> {
        Ok(self.get::<()>(&Ledger(top).retired_key())?.is_some())
    }

    pub(super) fn job(&mut self, top: FileId) -> Result<Option<Job>, FsError> {
        self.get(&jobs_key().number(top.0))
    }

    pub(super) fn put_job(&mut self, job: &Job) {
        self.put(&jobs_key().number(job.top.0), job);
    }
}

/// The rows of the job that has this top folder.
#[derive(Clone, Copy)]
pub struct Ledger(pub FileId);

impl Ledger {
    pub fn key(self) -> Key {
        Table::Import.key().bytes(b"r").number(self.0.0)
    }

    fn folder_key(self, origin: FileId) -> Key {
        self.key().bytes(b"n").number(origin.0)
    }

    pub fn record_key(self, origin: FileId, name: &[u8]) -> Key {
        self.folder_key(origin).bytes(name)
    }

    /// The [`Identity`] of the file that the name's record describes. Release 0.1 has noted none.
    pub fn identity_key(self, origin: FileId, name: &[u8]) -> Key {
        self.key().bytes(b"b").number(origin.0).bytes(name)
    }

    pub fn twin_key(self, print: Print) -> Key {
        self.key().bytes(b"t").bytes(&print.0)
    }

    /// There if the source's folder is a mount point.
    pub fn mount_key(self, origin: FileId) -> Key {
        self.mounts_key().number(origin.0)
    }

    pub fn mounts_key(self) -> Key {
        self.key().bytes(b"m")
    }

    /// That mount point's path below the source.
    pub fn mount_path_key(self, origin: FileId) -> Key {
        self.key().bytes(b"l").number(origin.0)
    }

    /// The inode number of the source's top.
    pub fn top_inode_key(self) -> Key {
        self.key().bytes(b"i")
    }

    /// The path that the last run was given, by which the import is known once its folder is gone.
    pub fn path_key(self) -> Key {
        self.key().bytes(b"p")
    }

    /// There from the start of a run until one has come to its end with no failure.
    pub fn unfinished_key(self) -> Key {
        self.key().bytes(b"u")
    }

    /// There once the source has been retired.
    pub fn retired_key(self) -> Key {
        self.key().bytes(b"x")
    }

    /// The version that a file has reached by nothing but the import's own links and unlinks.
    pub fn excuse_key(self, file: FileId) -> Key {
        self.key().bytes(b"e").number(file.0)
    }

    /// In the order of their names, from the first behind `after`.
    pub fn records(
        self,
        tables: &mut Tables,
        (origin, after): (FileId, &[u8]),
        limit: usize,
    ) -> Result<Vec<Record>, FsError> {
        tables.scan(&self.folder_key(origin), &self.record_key(origin, after).bytes(&[0]), limit)
    }

    pub fn is_untouched(self, tables: &mut Tables, inode: &Inode, baseline: u64) -> Result<bool, FsError> {
        Ok(inode.version == baseline || tables.get(&self.excuse_key(inode.id))? == Some(inode.version))
    }
}
