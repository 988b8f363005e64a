//! Messages and reports about importing and exporting.

use std::net::SocketAddr;

use bytes::Bytes;
use fanfs_layout::{ACL_ENTRIES_MAX, AclEntry, FileId, Timestamp};
use fanfs_xdr::{List, xdr_struct, xdr_union};
use serde::{Deserialize, Serialize};

use super::{Account, Bucket, Source, Stamp};

/// The most names that one message about a directory carries.
pub const PAGE_ITEMS_MAX: usize = 1024;
pub const XATTRS_MAX: usize = 255;
/// The most holes of one file that a listing names. Further ones count as data until they are moved in.
pub const HOLES_MAX: usize = 4096;
/// The most directories above a source, or above what is exported, that keep somebody out.
pub const GATES_MAX: usize = 256;
/// The most problems of each kind that a report names.
const PROBLEMS_MAX: u64 = 50;

/// An ACL as it is shown. A chmod can make a list four times as long as it was set, and showing it twice as long again.
pub type AclEntries = List<AclEntry, { 8 * ACL_ENTRIES_MAX }>;

xdr_struct! {
    /// A directory or a bucket, as a command names it.
    pub struct Outside {
        pub location: Source,
        /// The endpoint in the command's environment, for a bucket that neither it nor the configuration gives one.
        pub default_endpoint: Option<String>,
    }

    #[derive(Copy, Default)]
    pub struct Owner {
        pub uid: u32,
        pub gid: u32,
    }

    pub struct ImportQuery {
        pub source: Outside,
        pub path: Bytes,
        /// The owner of a bucket's objects, which have none. If this or the mode is not given, it stays as in the last
        /// run.
        pub owner: Option<Owner>,
        pub mode: Option<u32>,
        /// Whether to believe a source that has become empty, or is no mount point any more.
        pub accepts_empty: bool,
        /// Whether to bring back what was deleted or renamed since an earlier run.
        pub restores: bool,
        /// Whether to take a file for unchanged if its size, inode number and mtime are, whatever its ctime says.
        pub trusts_mtime: bool,
        /// Whether to take the directories in which a NAS shows its snapshots too.
        pub takes_snapshots: bool,
    }

    /// An extended attribute in the `user.` namespace, named without that prefix.
    pub struct Xattr {
        pub name: Bytes,
        pub value: Bytes,
    }

    /// All about a file but its names and its bytes.
    pub struct Item {
        pub kind: Kind,
        pub mode: u32,
        /// The file's ACL, unless its mode says it all.
        pub acl: Option<AclEntries>,
        pub owner: Owner,
        pub links: u32,
        pub accessed: Timestamp,
        pub modified: Timestamp,
        pub xattrs: List<Xattr, XATTRS_MAX>,
    }

    pub struct Scanned {
        pub name: Bytes,
        pub item: Item,
        pub stamp: Stamp,
        /// The inode's birth time, if the file system gives one. A new file may get the inode number of a deleted one.
        pub born: Option<Timestamp>,
        /// The file's holes, in order. A file system that cannot tell gives none.
        pub holes: List<Hole, HOLES_MAX>,
        pub warning: Option<String>,
    }

    #[derive(Copy)]
    pub struct Hole {
        pub start: u64,
        pub end: u64,
    }

    /// Who may search a directory: the first entry that matches decides. Each names an id, or everyone.
    pub struct Gate(pub AclEntries);

    pub struct Skipped {
        pub name: Bytes,
        pub reason: String,
    }

    pub struct Child {
        pub name: Bytes,
        pub is_directory: bool,
    }

    /// Asks a data server about a source. It keeps nothing between two calls.
    pub struct Scan {
        pub source: Source,
        pub question: Question,
    }

    /// Which file system a directory is on. It tells a NAS from the empty directory that it is mounted over.
    #[derive(Copy, Default)]
    pub struct MountIdentity {
        pub device: u64,
        pub inode: u64,
        pub is_mount_point: bool,
    }

    pub struct SourcePage {
        pub mount_identity: MountIdentity,
        pub entries: List<Scanned, PAGE_ITEMS_MAX>,
        pub skipped: List<Skipped, PAGE_ITEMS_MAX>,
        /// Where the next page begins, or `None` on the last page.
        pub next: Option<Cursor>,
    }

    pub struct Listed {
        pub name: Bytes,
        pub file: FileId,
        pub is_directory: bool,
    }

    pub struct Exported {
        pub item: Item,
        /// A number that rises with every change to the file.
        pub version: u64,
        pub may_have_holes: bool,
        pub is_being_written: bool,
    }

    pub struct ReadRoute {
        pub address: SocketAddr,
        pub handle: Bytes,
    }
}

xdr_union! {
    pub enum Kind {
        File { size: u64 } = 1,
        Directory = 2,
        Block { major: u32, minor: u32 } = 3,
        Character { major: u32, minor: u32 } = 4,
        Symlink(Bytes) = 5,
        Socket = 6,
        Fifo = 7,
    }

    pub enum Cursor {
        Start = 0,
        /// A position in a directory, as `telldir` gives it.
        Offset(u64) = 1,
        Token(String) = 2,
        AfterKey(String) = 3,
    }

    /// What a data server is asked about a source. Paths are below the source, without a leading slash.
    pub enum Question {
        /// Asks whether the source can be imported. Only here may a directory's path have symbolic links in it.
        Check = 0,
        List { path: Bytes, cursor: Cursor } = 1,
        /// Asks which of `children` the directory is sure not to have.
        Lacks { path: Bytes, children: List<Child, PAGE_ITEMS_MAX> } = 2,
        /// Asks whom the directories above the source keep out.
        Gates = 3,
        /// Asks which of these objects the bucket refuses to give out. The bucket is asked for one byte of each.
        Probe { path: Bytes, names: List<Bytes, PAGE_ITEMS_MAX> } = 4,
    }

    pub enum ScanReply {
        /// The source can be imported. `source` is in its one canonical form.
        Checked { source: Source, top: Item, warning: Option<String> } = 0,
        Page(SourcePage) = 1,
        Lacking { mount_identity: MountIdentity, is_lacking: List<bool, PAGE_ITEMS_MAX> } = 2,
        Failed { reason: String } = 3,
        Gates(List<Gate, GATES_MAX>) = 4,
        Refused(List<Skipped, PAGE_ITEMS_MAX>) = 5,
    }

    /// A request from `fanfs export` to the metadata server.
    pub enum Export {
        /// Begins an export. Fails if writing `path` out to `target` could change an imported file that is still
        /// needed.
        Begin { path: Bytes, target: Outside } = 0,
        List { directory: FileId, after: u64 } = 1,
        /// Asks for a file's attributes. The answer reflects every write that a client has flushed.
        Look(FileId) = 2,
        FindData { file: FileId, offset: u64 } = 3,
        /// Asks for handles to read the segment at `offset`. `has_failed` says that a READ there has just given an I/O
        /// error.
        Grant { file: FileId, offset: u64, has_failed: bool } = 4,
        /// Asks what is left of the item's permissions for those who pass the gates.
        Confine { item: Item, gates: List<Gate, GATES_MAX> } = 5,
    }

    pub enum ExportReply {
        /// The export may begin. `gates` are those of the directories above `top`.
        Begun { top: Listed, target: Source, gates: List<Gate, GATES_MAX> } = 0,
        Page { entries: List<Listed, PAGE_ITEMS_MAX>, next: Option<u64> } = 1,
        Found(Exported) = 2,
        /// The next range of data, which is empty if only a hole follows.
        Data { start: u64, end: u64 } = 3,
        /// The copies of a segment, best first, and where in the file it ends.
        Granted { routes: List<ReadRoute, PAGE_ITEMS_MAX>, end: u64 } = 4,
        Again = 5,
        Gone = 6,
        Failed { reason: String } = 7,
        Confined { item: Item, warning: Option<String> } = 8,
    }
}

impl Account {
    /// Fills this account's unset fields from `other`. The profile and the credentials file are taken as a pair.
    fn or(self, other: &Self) -> Self {
        let region = self.region.clone().or(other.region.clone());
        let has_keys = self.profile.is_some() || self.credentials_file.is_some();
        Self { region, ..if has_keys { self } else { other.clone() } }
    }
}

impl Outside {
    /// Gives a bucket what the command leaves open: as for the first of `known` that has its name, or else the default.
    pub fn completed<'a>(self, known: impl Iterator<Item = &'a Bucket>) -> Source {
        let Source::Prefix(mut bucket) = self.location else { return self.location };
        let namesakes: Vec<_> = known.filter(|other| other.name() == bucket.name()).collect();
        let is_given = bucket.endpoint.is_some();
        if !is_given {
            bucket.endpoint = namesakes.first().and_then(|it| it.endpoint.clone()).or(self.default_endpoint);
        }
        // Another server's bucket of that name is another bucket.
        if let Some(same) = namesakes.iter().find(|other| !is_given || other.server() == bucket.server()) {
            bucket.account = bucket.account.or(&same.account);
        }
        Source::Prefix(bucket)
    }
}

impl Scanned {
    pub fn new(name: Bytes, item: Item, stamp: Stamp) -> Self {
        Self { name, item, stamp, born: None, holes: List::default(), warning: None }
    }
}

impl Item {
    /// An item that is root's and has no permissions, no extended attributes and one name.
    pub fn bare(kind: Kind, modified: Timestamp) -> Self {
        let (owner, xattrs) = (Owner::default(), List::default());
        Self { kind, mode: 0, acl: None, owner, links: 1, accessed: modified, modified, xattrs }
    }

    pub fn is_directory(&self) -> bool {
        self.kind == Kind::Directory
    }

    /// The size of a regular file, or zero for anything else.
    pub fn size(&self) -> u64 {
        if let Kind::File { size } = self.kind { size } else { 0 }
    }
}

/// The path of `name` in the directory at `path`, which is empty for the top.
pub fn below(path: &[u8], name: &[u8]) -> Bytes {
    if path.is_empty() { Bytes::copy_from_slice(name) } else { [path, name].join(&b'/').into() }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProblemKind {
    Failed,
    /// The file has changed on both sides, and stays as it is here.
    Conflict,
    /// The file is gone from the source, and stays because this may be its only copy.
    Kept,
    Warning,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub kind: ProblemKind,
    /// The file's path below the top, which is `.`.
    pub path: String,
    pub reason: String,
}

/// One line of `source list`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceReport {
    /// Where the source was imported to. It is unknown for some imports whose directory is gone.
    pub path: Option<String>,
    pub source: String,
    /// The source's files that something here is still read from.
    pub files_left: u64,
    pub bytes_left: u64,
}

/// What an import or an export has done. It counts names, those of directories too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TransferReport {
    pub added: u64,
    pub updated: u64,
    pub removed: u64,
    pub unchanged: u64,
    pub failed: u64,
    pub conflicts: u64,
    pub kept: u64,
    pub warnings: u64,
    /// The sizes of the files that were added or updated.
    pub bytes: u64,
    pub seconds: f64,
    /// The first problems of each kind.
    pub problems: Vec<Problem>,
}

impl TransferReport {
    pub fn note(&mut self, kind: ProblemKind, path: &[u8], reason: impl ToString) {
        let count = match kind {
            ProblemKind::Failed => &mut self.failed,
            ProblemKind::Conflict => &mut self.conflicts,
            ProblemKind::Kept => &mut self.kept,
            ProblemKind::Warning => &mut self.warnings,
        };
        *count += 1;
        if *count <= PROBLEMS_MAX {
            let path = if path.is_empty() { ".".into() } else { String::from_utf8_lossy(path).into_owned() };
            self.problems.push(Problem { kind, path, reason: reason.to_string() });
        }
    }

    /// How many names have been dealt with.
    pub fn done(&self) -> u64 {
        self.added + self.updated + self.unchanged + self.failed + self.conflicts
    }
}
