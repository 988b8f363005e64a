//! What the store holds: every table, with the types of its keys and records.
//!
//! A key is a table's prefix followed by big-endian ids, so that related rows sort together. A value is the XDR
//! form of its record, and one byte for its [`version`]. Nothing here reads or writes the store.

mod accounts;
mod drive;
mod import;
mod indexes;
mod inode;
mod jobs;
mod key;
mod object;
mod remote;
mod table;
mod tables;
mod version;
mod volume;

pub use self::accounts::{Account, LinkShare, LinkedFile, QUOTAS_PER_FILE_MAX, Quota, QuotaIds, Totals};
pub use self::drive::{AdminState, DriveRecord, Fence};
pub use self::import::{
    IMPORTS, ImportJob, Ledger, NameRecord, Print, Shape, SourceIdentity, Twin, bucket_account,
};
pub use self::indexes::{Cached, DriveUsage, Expiry, WorkItem, WorkTotals};
pub use self::inode::{
    Body, Cookie, Device, DirectoryBody, Entry, FileBody, Inode, ParentLink, SegmentRow, XATTRS_MAX,
    XattrEntry,
};
pub use self::jobs::{Bookmark, Due, RecountStage, Snapshot};
pub use self::key::Key;
pub use self::object::{
    Answer, CacheRequest, CacheTarget, Cause, Object, ObjectOwner, Phase, Priority, Replica, ReplicaState,
};
pub use self::remote::{
    BucketUsage, Dependent, Erasure, IndexedDependents, Remote, Site, SourceFile, SourceUsage,
};
pub use self::table::{Guard, Row, Rows};
pub use self::tables::{
    ACCOUNTS, BACKLOG, BUCKET_USAGE, CACHED, CLIENTS, COUNTERS, DEPENDENTS, DEPENDENTS_INDEXED, DRIVE_USAGE,
    DRIVES, DUE, ERASURES, EXPIRIES, EXPORTS, INODES, INTENTS, LINKED_BYTES, LINKED_FILES, LINKS, LISTINGS,
    NAMES, OBJECTS, ORIGIN, ORPHANS, PINS, POLICIES, QUOTAS, QUOTAS_BY_LINK, RECOUNT, REJOINED,
    REPLICAS_BY_DRIVE, RESTORED, RESULTS, REVIEWS, SCRUB, SEGMENTS, SNAPSHOTS, SOURCE_USAGE, TRASH, UNSEALED,
    UNSETTLED, VOLUME, WORK_ITEMS, XATTR_NAMES, XATTR_VALUES, describe_key,
};
pub use self::volume::{Counters, ExportsInForce, NOWHERE, Origin, ROOT, Restored, StoredResult, Volume};
#[cfg(test)]
pub use self::{key::Text, table::Table};
