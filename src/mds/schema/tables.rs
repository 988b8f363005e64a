//! Every table of the store, but for those of imports. The prefixes are part of the store's format.

use bytes::Bytes;
use fanfs_control::Intent;
use fanfs_layout::{DriveId, Epoch, FileId, ObjectId, SegmentIndex, Timestamp};
use fanfs_xdr::List;

use super::accounts::{Account, LinkedFile, Quota, QuotaIds};
use super::drive::DriveRecord;
use super::indexes::{Cached, DriveUsage, Expiry, WorkItem, WorkTotals};
use super::inode::{Cookie, Entry, Inode, ParentLink, SegmentRow, XATTRS_MAX, XattrEntry};
use super::jobs::{Bookmark, Due, RecountStage, Snapshot};
use super::key::Text;
use super::object::{Object, Priority};
use super::remote::{BucketUsage, Dependent, Erasure, IndexedDependents, SourceFile, SourceUsage};
use super::table::{Guard, Table};
use super::volume::{Counters, ExportsInForce, Origin, Restored, StoredResult, Volume};

/// The volume's identity and term.
pub static VOLUME: Table<(), Volume> = Table::new(b"V", Guard::Row);
/// The last ids that were handed out. The commit that uses one writes this row itself.
pub static COUNTERS: Table<(), Counters> = Table::new(b"C", Guard::Derived);
/// This row exists once the volume has been restored from a backup.
pub static RESTORED: Table<(), Restored> = Table::new(b"R", Guard::Row);
/// The time of the last restore since which each drive has joined, by the drive's UUID.
pub static REJOINED: Table<Text, Timestamp> = Table::new(b"R", Guard::Row);
/// Which store this is, as its copy and the drives' notices name it.
pub static ORIGIN: Table<(), Origin> = Table::new(b"L", Guard::Row);
/// The exports that layouts were last granted under.
pub static EXPORTS: Table<(), ExportsInForce> = Table::new(b"X", Guard::Row);
/// The clients that may reclaim state after a restart, by owner.
pub static CLIENTS: Table<Text, Bytes> = Table::new(b"c", Guard::Row);
/// The last change on each slot of a session, in a fixed number of rows that are written over.
pub static RESULTS: Table<u64, StoredResult> = Table::new(b"A", Guard::Derived).uncached();

/// The inodes. A transaction tracks them, so they are not written as rows.
pub static INODES: Table<FileId, Inode> = Table::new(b"i", Guard::File);
/// Each directory's entries, by name.
pub static NAMES: Table<(FileId, Text), Entry> = Table::new(b"n", Guard::File);
/// Each directory's entries, in the order of a listing.
pub static LISTINGS: Table<(FileId, Cookie), Entry> = Table::new(b"l", Guard::File).uncached();
/// The names of a file with hard links, but for the one in its inode, by file, directory and name.
pub static LINKS: Table<(FileId, FileId, Text), ParentLink> = Table::new(b"k", Guard::File).uncached();
/// The names of each file's extended attributes.
pub static XATTR_NAMES: Table<FileId, List<XattrEntry, XATTRS_MAX>> = Table::new(b"x", Guard::File);
/// The values of extended attributes. They share their prefix with the names, so they are not scanned.
pub static XATTR_VALUES: Table<(FileId, Text), Bytes> = Table::new(b"x", Guard::File);
/// The files without a name, which are kept while they are open.
pub static ORPHANS: Table<FileId, FileId> = Table::new(b"o", Guard::File);

pub static SEGMENTS: Table<(FileId, SegmentIndex), SegmentRow> = Table::new(b"s", Guard::File);
/// The files with a segment that may take writes.
pub static UNSEALED: Table<FileId, FileId> = Table::new(b"u", Guard::File).uncached();
/// The objects. A transaction tracks them, so they are not written as rows.
pub static OBJECTS: Table<ObjectId, Object> = Table::new(b"O", Guard::Object);
/// The objects that are kept for a snapshot which is being made.
pub static PINS: Table<ObjectId, ObjectId> = Table::new(b"g", Guard::Object);
/// The objects that each drive has a replica of.
pub static REPLICAS_BY_DRIVE: Table<(DriveId, ObjectId), ObjectId> =
    Table::new(b"h", Guard::Derived).uncached();
/// The mover's work, most urgent first.
pub static WORK_ITEMS: Table<(Priority, ObjectId), WorkItem> = Table::new(b"m", Guard::Derived).uncached();
/// How many work items have each priority.
pub static BACKLOG: Table<Priority, WorkTotals> = Table::new(b"M", Guard::Row);
/// Each drive's cached replicas, from the least recently read.
pub static CACHED: Table<(DriveId, Timestamp, ObjectId), Cached> =
    Table::new(b"a", Guard::Derived).uncached();
/// The staged objects, by when their staging first ends.
pub static EXPIRIES: Table<(Timestamp, ObjectId), Expiry> = Table::new(b"e", Guard::Derived).uncached();
/// The keys that are to be deleted from buckets.
pub static ERASURES: Table<(ObjectId, Epoch), Erasure> = Table::new(b"E", Guard::Object).uncached();
/// How much each bucket holds, by its name.
pub static BUCKET_USAGE: Table<Text, BucketUsage> = Table::new(b"B", Guard::Row);
/// The objects that are still read from an imported source, by a digest of the source's address.
pub static DEPENDENTS: Table<(u64, SourceFile, ObjectId), Dependent> =
    Table::new(b"r", Guard::Derived).uncached();
/// How much depends on each source, by the same digest.
pub static SOURCE_USAGE: Table<u64, SourceUsage> = Table::new(b"Wu", Guard::Row);
/// How far [`DEPENDENTS`] covers the objects that are older than it.
pub static DEPENDENTS_INDEXED: Table<(), IndexedDependents> = Table::new(b"Wc", Guard::Row);

/// The drives. They change only while no other transaction runs.
pub static DRIVES: Table<DriveId, DriveRecord> = Table::new(b"D", Guard::Derived);
pub static DRIVE_USAGE: Table<DriveId, DriveUsage> = Table::new(b"U", Guard::Row);
/// The changes that each drive has yet to acknowledge.
pub static INTENTS: Table<(DriveId, Epoch), Intent> = Table::new(b"t", Guard::Derived).uncached();

/// A digest of the policies that files were last reviewed under.
pub static POLICIES: Table<(), [u8; 32]> = Table::new(b"P", Guard::Row);
/// The directories whose entries have yet to be reviewed.
pub static REVIEWS: Table<FileId, Bookmark> = Table::new(b"p", Guard::Row);
/// When a rule on idle time may begin to apply to a file.
pub static DUE: Table<(Timestamp, FileId), Due> = Table::new(b"d", Guard::Derived).uncached();
/// The last object that the background scrub has read.
pub static SCRUB: Table<(), ObjectId> = Table::new(b"S", Guard::Row);
/// How far the space that release 0.1.0 stored has been corrected.
pub static RECOUNT: Table<(), RecountStage> = Table::new(b"N", Guard::Row);

/// How much lies below each directory.
pub static ACCOUNTS: Table<FileId, Account> = Table::new(b"q", Guard::Row);
/// The directories whose totals their parent has yet to hear. The lock of a directory's account guards its row.
pub static UNSETTLED: Table<FileId, FileId> = Table::new(b"T", Guard::Derived);
pub static QUOTAS: Table<FileId, Quota> = Table::new(b"Q", Guard::File);
/// The quotas over each row of [`LINKS`].
pub static QUOTAS_BY_LINK: Table<(FileId, FileId, Text), QuotaIds> = Table::new(b"Kn", Guard::File);
/// The quotas that each file counts in because of its hard links.
pub static LINKED_FILES: Table<FileId, LinkedFile> = Table::new(b"Kf", Guard::File);
/// The bytes that count in each quota because of hard links.
pub static LINKED_BYTES: Table<FileId, u64> = Table::new(b"Kq", Guard::Row);

/// The snapshots, by their top directory.
pub static SNAPSHOTS: Table<FileId, Snapshot> = Table::new(b"F", Guard::File);
/// The trees that hang nowhere, and are being built or deleted.
pub static TRASH: Table<FileId, Bookmark> = Table::new(b"f", Guard::File);

/// Says what the record at `key` is about, in words that are safe for a terminal.
pub fn describe_key(key: &[u8]) -> String {
    if let Some(row) = INODES.row_of(key) {
        format!("inode {}", row.file().0)
    } else if let Some(row) = NAMES.row_of(key) {
        format!("the name \"{}\" in directory {}", row.text(1).escape_ascii(), row.file().0)
    } else if let Some(row) = LISTINGS.row_of(key) {
        format!("entry {} of directory {}", row.number(1).unwrap_or(0), row.file().0)
    } else if let Some(row) = ACCOUNTS.row_of(key) {
        format!("the totals of directory {}", row.file().0)
    } else if let Some(row) = SEGMENTS.row_of(key) {
        format!("a segment of inode {}", row.file().0)
    } else {
        format!("key \"{}\"", key.escape_ascii())
    }
}
