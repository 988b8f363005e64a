//! The copy of the metadata that a data server keeps: how it is written, announced and read back.

use bytes::Bytes;
use fanfs_layout::{Term, Timestamp};
use fanfs_xdr::{Decoder, List, XdrError, xdr_struct, xdr_union};

use super::{DriveUuid, RowChange};

/// The most copies of the metadata on a drive. It has two whole ones only while one replaces the other, or after a
/// crash at that moment.
pub const COPIES_PER_DRIVE_MAX: usize = 8;
/// The most that one entry's changes take. It leaves room in a record of the control link.
pub const ENTRY_BYTES_MAX: usize = 12 << 20;
const ENTRIES_PER_READ_MAX: usize = 4096;

xdr_struct! {
    /// Counts a store's commits, over restarts too.
    #[derive(Copy, Default, PartialOrd, Ord)]
    pub struct CommitNumber(pub u64);

    /// Names a store's history, and is drawn at random. A store that is restored or recovered has a new one, as its
    /// commits are counted anew.
    #[derive(Copy, PartialOrd, Ord)]
    pub struct Lineage(pub u64);

    /// Names a commit. The term tells it from one of the same number that a crash undid.
    #[derive(Copy, PartialOrd, Ord)]
    pub struct LogPosition {
        pub term: Term,
        pub commit: CommitNumber,
        pub lineage: Lineage,
    }

    /// Names a copy or a notice. Both are drawn from one count, so they sort by age.
    #[derive(Copy, PartialOrd, Ord)]
    pub struct Serial {
        pub term: Term,
        pub count: u64,
    }

    /// Tells every drive whether a copy has all that is acknowledged. It goes out before anything is acknowledged that
    /// the notice before it would not cover, so `recover` can tell a complete copy from an old one.
    pub struct CopyNotice {
        pub issued: Serial,
        pub lineage: Lineage,
        /// The copy that commits wait for, or `None` while they go on without one.
        pub current: Option<CurrentCopy>,
    }

    pub struct CurrentCopy {
        pub id: Serial,
        pub node: String,
    }

    /// A whole copy on a drive.
    #[derive(Copy)]
    pub struct HeldCopy {
        pub id: Serial,
        pub end: LogPosition,
        /// Where the copy ended before its last entry, if it was whole then. The store may have crashed without that
        /// entry.
        pub previous_end: Option<LogPosition>,
    }

    /// A copy as it was when it first became whole.
    #[derive(Copy)]
    pub struct StoredImage {
        pub bytes: u64,
        pub made_at: Timestamp,
    }

    /// What a drive has of the metadata, as it says when it joins.
    #[derive(Default)]
    pub struct HeldMetadata {
        pub copies: List<HeldCopy, COPIES_PER_DRIVE_MAX>,
        pub notice: Option<CopyNotice>,
    }

    /// [`RowChange`]s in their XDR form, one after the other. A data server stores them unread.
    pub struct EncodedChanges(pub Bytes);

    /// Commits, rows of the store's image, or both. Applied in order, a copy's entries give the store.
    pub struct LogEntry {
        /// The store's format version.
        pub format: u32,
        pub written_at: Timestamp,
        /// The last commit that the entry includes.
        pub end: LogPosition,
        /// Whether the image is complete by now, so that the copy equals the store as it was at `end`.
        pub is_whole: bool,
        pub changes: EncodedChanges,
    }

    /// Appends an entry to a copy. It is answered once the entry is durable, or with the reason why it is not.
    pub struct AppendEntry {
        pub drive: DriveUuid,
        pub copy: Serial,
        /// The end of the copy that the entry follows. `None` begins the copy, and a [`HeldCopy::previous_end`] has the
        /// entry replace the last one.
        pub after: Option<LogPosition>,
        pub entry: LogEntry,
    }

    /// Has a node's drives store a notice. `None` says that the store needs no copies, as a database has replicas of
    /// its own.
    pub struct PostNotice(pub Option<CopyNotice>);

    #[derive(Copy)]
    pub struct ReadEntries {
        pub drive: DriveUuid,
        pub copy: Serial,
        /// Where to read: 0, or the `next` of the last answer.
        pub offset: u64,
    }
}

xdr_union! {
    pub enum AppendReply {
        /// The entry is durable. This gives the size that the copy has now, and its image once that is complete.
        Stored { bytes: u64, image: Option<StoredImage> } = 0,
        Failed { reason: String } = 1,
    }

    pub enum EntriesReply {
        /// The next entries. The copy ends where `next` is `total`.
        Entries { entries: List<LogEntry, ENTRIES_PER_READ_MAX>, next: u64, total: u64 } = 0,
        /// The entry at the offset cannot be read.
        Damaged { reason: String } = 1,
        Failed { reason: String } = 2,
    }
}

impl EncodedChanges {
    pub fn decode_all(&self) -> Result<Vec<RowChange>, XdrError> {
        let mut input = Decoder::new(self.0.clone());
        std::iter::from_fn(|| (input.remaining() > 0).then(|| input.get())).collect()
    }
}
