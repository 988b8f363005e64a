//! What imports remember from one run to the next.
//!
//! A record belongs to a name in the source, whatever becomes of the file here. So its key has the id of the
//! first directory that was made for its parent, the *origin*, which outlives a rename or a removal.

use bytes::Bytes;
use fanfs_control::import::{Item, Owner};
use fanfs_control::{Account, Bucket, Source};
use fanfs_layout::{FileId, Timestamp};
use fanfs_xdr::{Encoder, xdr_struct, xdr_union};

use super::key::{Key, KeyOf, Text};
use super::table::{Guard, Row, Rows, Table};

/// The imports, by their top directory.
pub static IMPORTS: Table<FileId, ImportJob> = Table::new(b"Ij", Guard::Row).uncached();
/// The accounts of imported buckets, by a digest of their server and URL.
static BUCKET_ACCOUNTS: Table<Text, Account> = Table::new(b"Ia", Guard::Row);

// The tables of a ledger share their prefix, and `Ledger` names their rows. Those that have a row for each name need
// no lock, since only the run that holds the import changes them, in one transaction at a time.
static LEDGERS: Table<(FileId, Text), ()> = Table::new(b"Ir", Guard::Derived).uncached();
static RECORDS: Table<(Section, FileId, Text), NameRecord> = Table::new(b"Ir", Guard::Derived).uncached();
static IDENTITIES: Table<(Section, FileId, Text), SourceIdentity> =
    Table::new(b"Ir", Guard::Derived).uncached();
static TWINS: Table<(Section, Text), Twin> = Table::new(b"Ir", Guard::Derived).uncached();
static EXCUSES: Table<(Section, FileId), u64> = Table::new(b"Ir", Guard::Derived).uncached();
static MOUNT_POINTS: Table<(Section, FileId), ()> = Table::new(b"Ir", Guard::Row).uncached();
static MOUNT_PATHS: Table<(Section, FileId), Bytes> = Table::new(b"Ir", Guard::Row).uncached();
static TOP_INODES: Table<Section, u64> = Table::new(b"Ir", Guard::Row).uncached();
static PATHS: Table<Section, Bytes> = Table::new(b"Ir", Guard::Row).uncached();
static MARKS: Table<Section, ()> = Table::new(b"Ir", Guard::Row);

xdr_struct! {
    /// One source and the directory that it is imported into. It outlives that directory, as files may have left it.
    pub struct ImportJob {
        pub top: FileId,
        pub source: Source,
        /// The owner of a bucket's objects, which have none of their own.
        pub owner: Owner,
        /// The mode of a bucket's objects.
        pub mode: u32,
        /// The record of the top directory, unless that keeps attributes of its own.
        pub record: Option<NameRecord>,
        /// How many names the last complete run found.
        pub names: u64,
    }

    /// A digest of all that an import takes from a source's file.
    #[derive(Copy)]
    pub struct Print(pub [u8; 16]);

    /// What an import has made of one name in its source.
    pub struct NameRecord {
        pub name: Bytes,
        pub file: FileId,
        pub print: Print,
        /// How the import left the file: a directory's attributes as a digest, or the version of anything else.
        pub baseline: u64,
        pub shape: Shape,
    }

    /// What tells a directory's file from another that has taken its name, once no object has its stamp any more.
    #[derive(Copy)]
    pub struct SourceIdentity {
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

xdr_union! {
    #[derive(Copy)]
    pub enum Shape {
        Single = 0,
        Linked = 1,
        Directory { origin: FileId, modified: Timestamp } = 2,
    }
}

impl ImportJob {
    /// Gives an object the owner and the mode that it lacks. A directory can be entered by whoever may read.
    pub fn dressed(&self, item: Item) -> Item {
        let mode = if item.is_directory() { self.mode | 0o700 | (self.mode & 0o444) >> 2 } else { self.mode };
        if let Source::Prefix(_) = self.source { Item { mode, owner: self.owner, ..item } } else { item }
    }
}

impl NameRecord {
    pub fn is_directory(&self) -> bool {
        matches!(self.shape, Shape::Directory { .. })
    }
}

/// Gives the row of an imported bucket's account. Another server's bucket of the same name has another row.
pub fn bucket_account(bucket: &Bucket) -> Row<Account> {
    let mut parts = Encoder::of(&bucket.server());
    parts.put(&bucket.url.trim_end_matches('/').to_owned());
    BUCKET_ACCOUNTS.at(blake3::hash(&parts.into_bytes()).as_bytes())
}

/// The part of a key that names a ledger, and by a letter one of its tables.
struct Section(Ledger, &'static [u8; 1]);

impl KeyOf<Section> for Section {
    fn append_to(self, key: &mut Key) {
        let Self(Ledger(top), letter) = self;
        KeyOf::<(FileId, Text)>::append_to((top, letter), key);
    }
}

/// The rows of the import that has this top directory.
#[derive(Clone, Copy)]
pub struct Ledger(pub FileId);

impl Ledger {
    /// Gives the rows of all its tables, whose records cannot be read by these names.
    pub fn rows(self) -> Rows<()> {
        LEDGERS.under(self.0)
    }

    pub fn record(self, origin: FileId, name: &[u8]) -> Row<NameRecord> {
        RECORDS.at((Section(self, b"n"), origin, name))
    }

    /// Gives a directory's records in the order of their names, from the first behind `after`.
    pub fn records_after(self, origin: FileId, after: &[u8]) -> Rows<NameRecord> {
        RECORDS.under_both((Section(self, b"n"), origin)).after(&self.record(origin, after))
    }

    /// Gives the row about the file that the name's record describes. Release 0.1 has written none.
    pub fn identity(self, origin: FileId, name: &[u8]) -> Row<SourceIdentity> {
        IDENTITIES.at((Section(self, b"b"), origin, name))
    }

    pub fn twin(self, print: Print) -> Row<Twin> {
        TWINS.at((Section(self, b"t"), &print.0))
    }

    /// Gives the row of the version that a file has reached by nothing but the import's own links and unlinks.
    pub fn excuse(self, file: FileId) -> Row<u64> {
        EXCUSES.at((Section(self, b"e"), file))
    }

    /// Gives the row that exists if the source's directory is a mount point.
    pub fn mount_point(self, origin: FileId) -> Row<()> {
        MOUNT_POINTS.at((Section(self, b"m"), origin))
    }

    pub fn mount_points(self) -> Rows<()> {
        MOUNT_POINTS.under(Section(self, b"m"))
    }

    /// Gives the origin that one of [`Self::mount_points`] is about.
    pub fn origin_of(mount_point: &Row<()>) -> FileId {
        FileId(mount_point.key().last_chunk().map_or(0, |&id| u64::from_be_bytes(id)))
    }

    /// Gives the row of a mount point's path below the source. Release 0.1 has written none.
    pub fn mount_path(self, origin: FileId) -> Row<Bytes> {
        MOUNT_PATHS.at((Section(self, b"l"), origin))
    }

    /// Gives the row of the inode number that the source's top has.
    pub fn top_inode(self) -> Row<u64> {
        TOP_INODES.at(Section(self, b"i"))
    }

    /// Gives the row of the path that the last run was given, which names the import once its directory is gone.
    pub fn path(self) -> Row<Bytes> {
        PATHS.at(Section(self, b"p"))
    }

    /// Gives the row that exists from the start of a run until one has come to its end with no failure.
    pub fn unfinished(self) -> Row<()> {
        MARKS.at(Section(self, b"u"))
    }

    /// Gives the row that exists once `source retire` has succeeded for the source.
    pub fn retired(self) -> Row<()> {
        MARKS.at(Section(self, b"x"))
    }
}
